"""SmolLM2 and SmolVLM as GGUF files. They are converted here because llama.cpp's own converter needs PyTorch."""

import fcntl
import json
import re
from pathlib import Path

from .outside import CACHE, package, unavailable

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
VISION_REPOSITORY = "HuggingFaceTB/SmolVLM-256M-Instruct"


def model_file(layers=None):
    """With only its first few `layers` the model talks nonsense, but reads a long prompt many times as fast."""
    name = f"smollm2-135m-instruct-q8_0{f'-{layers}-layers' if layers else ''}"
    return cached(name, lambda target: convert(download(REPOSITORY), target, layers))


def vision_model_files():
    """The language model, and the projector that reads images for it."""
    return (
        cached("smolvlm-256m-instruct-q8_0", lambda target: convert(download(VISION_REPOSITORY), target, None)),
        cached(
            "smolvlm-256m-instruct-mmproj-q8_0", lambda target: convert_projector(download(VISION_REPOSITORY), target)
        ),
    )


def cached(name, make):
    path = CACHE / f"{name}.gguf"
    CACHE.mkdir(parents=True, exist_ok=True)
    with path.with_suffix(".lock").open("w") as lock:
        # Tests in other processes wait for this conversion instead of repeating it.
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            partial = path.with_suffix(".partial")
            make(partial)
            partial.replace(path)
    return path


def at_a_fixed_time(request):
    """What so small a model says changes with the time in its prompt, so it is always given the same one."""
    time = r"\w+day [\d-]+ \d\d:\d\d \(.*?\)"
    return json.loads(re.sub(time, "Monday 2027-01-04 09:00 (UTC+00:00)", json.dumps(request)))


def download(repository):
    hub = package("huggingface_hub")
    try:
        return Path(hub.snapshot_download(repository, allow_patterns=["config.json", "tokenizer*", "*.safetensors"]))
    except OSError as error:
        unavailable(f"{repository} cannot be downloaded: {error}")


def convert(source, target, layers):
    gguf = package("gguf")
    config = json.loads((source / "config.json").read_text())
    config = config.get("text_config", config)
    if layers:
        config["num_hidden_layers"] = layers
    writer = gguf.GGUFWriter(target, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    add_vocabulary(gguf, writer, source)
    add_weights(gguf, writer, source, config)
    finish(writer)


def convert_projector(source, target):
    gguf = package("gguf")
    config = json.loads((source / "config.json").read_text())
    vision, writer = config["vision_config"], gguf.GGUFWriter(target, "clip")
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type("idefics3")
    writer.add_vision_projection_dim(config["text_config"]["hidden_size"])
    writer.add_vision_projector_scale_factor(config["scale_factor"])
    writer.add_vision_image_size(vision["image_size"])
    writer.add_vision_preproc_image_size(vision["image_size"])  # Its own size would give up to sixteen tiles.
    writer.add_vision_patch_size(vision["patch_size"])
    writer.add_vision_embedding_length(vision["hidden_size"])
    writer.add_vision_feed_forward_length(vision["intermediate_size"])
    writer.add_vision_block_count(vision["num_hidden_layers"])
    writer.add_vision_head_count(vision["num_attention_heads"])
    writer.add_vision_attention_layernorm_eps(vision["layer_norm_eps"])
    writer.add_vision_use_gelu(True)
    writer.add_vision_image_mean([0.5] * 3)
    writer.add_vision_image_std([0.5] * 3)
    kinds = gguf.GGMLQuantizationType
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, vision["num_hidden_layers"])
    for original, tensor in gguf.utility.SafetensorsLocal(source / "model.safetensors").tensors.items():
        if name := names.get_name(original, try_suffixes=[".weight", ".bias"]):
            weights = gguf.dequantize(tensor.mmap_bytes(), kinds[tensor.dtype]).reshape(tensor.shape)
            kind = kinds.Q8_0 if weights.ndim == 2 and "position" not in name else kinds.F32
            writer.add_tensor(name, gguf.quantize(weights, kind), raw_dtype=kind)
    finish(writer)


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def add_vocabulary(gguf, writer, source):
    tokenizer = json.loads((source / "tokenizer.json").read_text(encoding="utf-8"))
    special = {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    ids = tokenizer["model"]["vocab"] | special
    tokens = sorted(ids, key=ids.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens])
    gguf.SpecialVocab(source, load_merges=True).add_to_gguf(writer)


def add_weights(gguf, writer, source, config):
    kinds = gguf.GGMLQuantizationType
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    head_size = config["hidden_size"] // config["num_attention_heads"]
    for original, tensor in gguf.utility.SafetensorsLocal(source / "model.safetensors").tensors.items():
        name = names.get_name(original.replace(".text_model", ""), try_suffixes=[".weight"])
        if name is None:  # of a layer that is left out, or of the projector
            continue
        weights = gguf.dequantize(tensor.mmap_bytes(), kinds[tensor.dtype]).reshape(tensor.shape)
        if ".attn_q." in name or ".attn_k." in name:
            # Position encoding turns pairs of values. The published weights keep a pair half a head apart, and
            # llama.cpp keeps it side by side.
            weights = weights.reshape(-1, 2, head_size // 2, tensor.shape[1]).swapaxes(1, 2).reshape(tensor.shape)
        kind = kinds.Q8_0 if weights.ndim == 2 else kinds.F32
        writer.add_tensor(name, gguf.quantize(weights, kind), raw_dtype=kind)

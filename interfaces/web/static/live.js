// Keeps a page fresh, follows a running turn's output, and sends its forms.
import { markGone, stays } from "./cards.js";
import { parse, patch } from "./patch.js";

const FOLLOW_MS = 400;
const NOTICES_MS = 3000;
const STILL_MS = 1500;
const DONE_MS = 5000;
const REFUSED_MS = 20000;
const PATIENCE_MS = 20000;
// Each of Tickwork's pages and fragments has one of these. A proxy's sign-in page may have the status 200 too.
const OWN_PARTS = "#obstacles, #preview, .log";
const NO_ANSWER = "Tickwork does not answer, so this page is out of date.";
const NOT_SENT = "Tickwork did not answer. Nothing here is lost: press the button again once it is back.";

const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
let sending = 0;
let latest = 0;
let pressedAt = -Infinity;
const timers = {};

// Returns the status, the parsed page and its URL. It never throws: the status is 0 if nothing answers.
export async function request(url, options = {}) {
  try {
    const signal = AbortSignal.timeout(PATIENCE_MS);
    const answer = await fetch(url, { signal, headers: { Accept: "text/html" }, ...options });
    const page = parse(await answer.text());
    return { status: answer.status, ok: answer.ok && page.querySelector(OWN_PARTS) !== null, url: answer.url, page };
  } catch {
    return { status: 0, ok: false };
  }
}

// The error message in an answer. Undefined if the answer is not Tickwork's own, such as a proxy's error page.
function errorIn({ status, page }) {
  if (status === 401) return "This browser is signed out. Run “tickwork open”, then come back: nothing here is lost.";
  return page?.querySelector("#cause, .editor #error")?.textContent;
}

function announce(id, text, forMs) {
  clearTimeout(timers[id]);
  if (forMs) timers[id] = setTimeout(announce, forMs, id, "");
  const banner = document.getElementById(id);
  banner.hidden = !text;
  if (banner.textContent !== text) banner.textContent = text;
}

// Waits until the last click or tap is a moment past, so that the page does not move under a double click.
async function pointerAtRest() {
  while (performance.now() < pressedAt + STILL_MS) await sleep(pressedAt + STILL_MS - performance.now());
}

// A page with no refresh interval, such as a form, has only its banner of obstacles refreshed.
async function refresh() {
  const asked = ++latest;
  const whole = document.querySelector("main").dataset.refreshMs;
  const answer = await request(whole ? location.href : `${document.body.dataset.root}/notices`);
  await pointerAtRest();
  if (sending || asked !== latest) return;
  if (answer.ok && !document.getElementById("stale").hidden) {
    announce("refused", "");
    dispatchEvent(new Event("reconnected"));
  }
  announce("stale", answer.ok ? "" : (errorIn(answer) ?? NO_ANSWER));
  if (!answer.ok) return;
  const focused = document.activeElement;
  const part = whole ? "main" : "obstacles";
  patch(document.getElementById(part), answer.page.getElementById(part), (gone) => stays(gone, pressedAt));
  if (whole) document.title = answer.page.title;
  // Moving an element takes the focus from it.
  if (focused !== document.activeElement) focused.focus({ preventScroll: true });
}

export async function keepFresh() {
  const refreshIfSeen = () => document.hidden || refresh();
  document.addEventListener("visibilitychange", refreshIfSeen);
  addEventListener("online", refreshIfSeen);
  addEventListener("pointerdown", () => (pressedAt = performance.now()));
  for (;;) {
    await sleep(Number(document.querySelector("main").dataset.refreshMs ?? NOTICES_MS));
    await refreshIfSeen();
  }
}

export async function followOutput() {
  for (;;) {
    await sleep(FOLLOW_MS);
    const log = document.querySelector("[data-follow]");
    if (!log || document.hidden) continue;
    const fresh = (await request(log.dataset.follow)).page?.querySelector(".log");
    if (!fresh || !log.dataset.follow) continue;
    for (const entry of [...fresh.children]) append(log, entry);
    if (fresh.dataset.follow) log.dataset.follow = fresh.dataset.follow;
    else {
      delete log.dataset.follow;
      await refresh();
    }
  }
}

function append(log, entry) {
  const last = log.lastElementChild;
  if (entry.dataset.source && entry.dataset.source === last?.dataset.source) {
    last.querySelector("samp").append(entry.querySelector("samp").textContent);
  } else log.append(entry);
}

// Sends a form with `fetch`, and navigates only after Tickwork has answered, so that typed text is never lost.
export async function send(event) {
  const form = event.target;
  if (!form.dataset.done) return;
  event.preventDefault();
  if (form.ariaBusy) return;
  form.ariaBusy = "true";
  sending += 1;
  announce("done", "");
  const answer = await request(form.action, { method: "POST", body: new URLSearchParams(new FormData(form)) });
  const isEditor = form.matches(".editor");
  // A refused edit changed nothing, so submit it natively to get the form back with the error beside its field.
  if (isEditor && !answer.ok && errorIn(answer)) form.submit();
  else announce("refused", answer.ok ? "" : (errorIn(answer) ?? NOT_SENT), REFUSED_MS);
  if (answer.ok) {
    showDone(form);
    await pointerAtRest();
    if (!isEditor) renew(form);
  } else event.submitter?.scrollIntoView({ block: "nearest" });
  sending -= 1;
  if (answer.ok && "leadsOn" in form.dataset) location.assign(answer.url);
  else if (answer.ok) await refresh();
  form.ariaBusy = null;
}

function showDone(form) {
  if (form.closest(".question")) markGone(form.closest("[data-card]"), form.dataset.done);
  announce("done", form.dataset.done, DONE_MS);
}

function renew(form) {
  form.reset();
  form.closest("details")?.removeAttribute("open");
  // A new nonce makes the next press a new action. A form that navigates keeps its nonce until the next page loads.
  if (!("leadsOn" in form.dataset)) form.elements.nonce.value = Math.random();
}

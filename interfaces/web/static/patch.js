// Updates a part of the page by changing only the nodes that differ, which preserves focus, selection, scroll position,
// typed text and open sections.

export const parse = (html) => new DOMParser().parseFromString(html, "text/html");

// Elements with an id are matched only by that id, so a focused link or button never turns into another task's.
// If the fresh page lacks such an element, it is removed unless `stays` returns true.
export function patch(shown, fresh, stays = () => false) {
  if (shown.nodeType !== Node.ELEMENT_NODE) {
    if (shown.nodeValue !== fresh.nodeValue) shown.nodeValue = fresh.nodeValue;
    return;
  }
  // `followOutput` updates the output of a running turn.
  if (shown.hasAttribute("data-follow") && fresh.hasAttribute("data-follow")) return;
  // Keep the nonce, so that a form which is resent after a refresh still counts as a repeat.
  if (shown.matches("input[name=nonce]") && fresh.matches("input[name=nonce]")) return;
  for (const name of shown.getAttributeNames()) {
    if (name !== "open" && !fresh.hasAttribute(name)) shown.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (name !== "open" && shown.getAttribute(name) !== value) shown.setAttribute(name, value);
  }
  const kept = new Set([...fresh.children].map((child) => child.id));
  const gone = [...shown.children].filter((child) => child.id && !kept.has(child.id));
  for (const child of gone) if (!stays(child)) child.remove();
  const from = (node) => (gone.includes(node) ? from(node.nextSibling) : node);
  let place = from(shown.firstChild);
  for (const child of [...fresh.childNodes]) {
    const match = child.id
      ? [...shown.children].find((each) => each.id === child.id)
      : place?.nodeName === child.nodeName && !place.id && place;
    if (match) patch(match, child, stays);
    if (match && match === place) place = from(place.nextSibling);
    else shown.insertBefore(match || child, place);
  }
  while (place) {
    const next = from(place.nextSibling);
    place.remove();
    place = next;
  }
}

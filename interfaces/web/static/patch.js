// Brings a part of the page up to date by changing only what differs, so that focus, selection, scroll, typed text and
// open sections stay.

export const parse = (html) => new DOMParser().parseFromString(html, "text/html");

// An element with an id is only ever matched with itself: a focused link or button must not turn into another task's.
// One that the fresh page lacks is removed, unless it `stays`.
export function patch(shown, fresh, stays = () => false) {
  if (shown.nodeType !== Node.ELEMENT_NODE) {
    if (shown.nodeValue !== fresh.nodeValue) shown.nodeValue = fresh.nodeValue;
    return;
  }
  // Output that is being followed keeps itself up to date.
  if (shown.hasAttribute("data-follow") && fresh.hasAttribute("data-follow")) return;
  // A form that is sent again after a refresh is still the same form.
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

// A card that the server no longer lists stays for a while if it held a question, since the next one's Approve would
// move under the finger. It also stays while it has a half-written reply.

const QUESTION_MS = 60000;

// The note covers a question's buttons, so the card keeps its height.
export function markGone(card, text) {
  if (card.dataset.gone) return;
  card.dataset.gone = performance.now();
  const note = Object.assign(document.createElement("p"), { className: "gone", textContent: text });
  (card.querySelector(".question") ?? card).append(note);
}

// Whether an element that the fresh page lacks has to stay. `pressedAt` is when the page was last pressed.
export function stays(element, pressedAt) {
  if (!element.matches("[data-card]")) {
    const cards = [...element.querySelectorAll("[data-card]")];
    for (const card of cards) if (!stays(card, pressedAt)) card.remove();
    element.dataset.gone = performance.now();
    return cards.some((card) => card.isConnected);
  }
  if (element.querySelector(".question")) {
    markGone(element, "It no longer waits here.");
    return performance.now() - Math.max(pressedAt, element.dataset.gone) < QUESTION_MS;
  }
  markGone(element, "This entry is no longer listed. Your reply is kept, and can still be sent.");
  return Boolean(element.querySelector("textarea")?.value);
}

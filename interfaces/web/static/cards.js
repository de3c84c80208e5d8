// Decides when to remove a card that the server no longer lists. An approval's card stays for a while, or the next
// card's Approve button would move under the pointer. Any card stays while it has a half-written reply.

const QUESTION_MS = 60000;

// Adds a note to the card. On an approval, the note covers the buttons, so the card keeps its height.
export function markGone(card, text) {
  if (card.dataset.gone) return;
  card.dataset.gone = performance.now();
  const note = Object.assign(document.createElement("p"), { className: "gone", textContent: text });
  (card.querySelector(".question") ?? card).append(note);
}

// Whether to keep an element that the fresh page lacks. `pressedAt` is the time of the last click or tap.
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

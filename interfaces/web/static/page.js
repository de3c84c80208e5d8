// The pages work without JavaScript. This adds live updates, the schedule's preview and forms that stay on the page.
import { followOutput, keepFresh, request, send } from "./live.js";
import { patch } from "./patch.js";

const TYPING_MS = 150;
const { root, lostAt } = document.body.dataset;

function previewWhileTyping(schedule) {
  let timer;
  let latest = 0;
  async function show() {
    const asked = ++latest;
    const fields = [...new FormData(schedule.form)].filter(([name]) => schedule.elements[name.replace("was.", "")]);
    const answer = await request(`${root}/preview?${new URLSearchParams(fields)}`);
    if (asked !== latest) return;
    const shown = document.getElementById("preview");
    if (answer.ok) patch(shown, answer.page.getElementById("preview"));
    else shown.textContent = "There is no preview: Tickwork does not answer, or this browser is signed out.";
  }
  schedule.addEventListener("input", () => {
    clearTimeout(timer);
    timer = setTimeout(show, TYPING_MS);
  });
  // After the Back button, the browser has restored the typed text by the time of this event.
  addEventListener("pageshow", show);
  addEventListener("reconnected", show);
  document.getElementById("ask-preview").hidden = true;
}

// Redirects a URL that lacks the secret root. Unlike a cookie, localStorage is private to this port, so it can hold that.
async function findRoot() {
  const known = localStorage.getItem("root");
  if (known && !location.pathname.startsWith(known) && (await request(`${known}/preview`)).ok) {
    location.replace(known + lostAt + (lostAt === "/" ? "" : location.search));
  }
}

if (root) {
  keepFresh();
  followOutput();
  document.addEventListener("submit", send);
  document.getElementById("refused").addEventListener("click", ({ target }) => (target.hidden = true));
  document.getElementById("sort")?.addEventListener("change", ({ target }) => target.form.requestSubmit());
  const schedule = document.getElementById("schedule");
  if (schedule) previewWhileTyping(schedule);
  localStorage.setItem("root", root);
} else if (lostAt) findRoot();

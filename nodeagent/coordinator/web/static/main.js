// The frame around the views, and which of them the address asks for.

import { connection, signIn } from "./api.js";
import * as dashboard from "./dashboard.js";
import { showTips } from "./dom.js";
import * as fleet from "./fleet.js";
import * as job from "./job.js";
import * as jobs from "./jobs.js";
import * as timeline from "./timeline.js";

// Each view's `show(signal, ...parts)` returns its element, and keeps it live until the signal aborts.
const VIEWS = [
  { pattern: /^\/jobs\/([\w-]+)\/ray$/, tab: "#/jobs", view: dashboard },
  { pattern: /^\/jobs\/(.+)$/, tab: "#/jobs", view: job },
  { pattern: /^\/jobs$/, tab: "#/jobs", view: jobs },
  { pattern: /^\/timeline$/, tab: "#/timeline", view: timeline },
  { pattern: /(?:)/, tab: "#/", view: fleet },
];

const main = document.querySelector("main");
let shown = new AbortController();

async function navigate(event) {
  shown.abort();
  const { signal } = (shown = new AbortController());
  await signIn();
  const path = location.hash.slice(1);
  const { pattern, tab, view } = VIEWS.find((each) => each.pattern.test(path));
  if (signal.aborted) return;
  for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.hash === tab ? "page" : null;
  main.replaceChildren(view.show(signal, ...path.match(pattern).slice(1).map(decoded)));
  if (event) main.focus({ preventScroll: true });
  scrollTo(0, 0);
}

/** The browser escapes what is typed into an address, but leaves a lone % alone. */
function decoded(part) {
  try {
    return decodeURIComponent(part);
  } catch {
    return part;
  }
}

function offerThemes(button) {
  const system = matchMedia("(prefers-color-scheme: dark)");
  const isDark = () => (localStorage.theme ? localStorage.theme === "dark" : system.matches);
  const apply = () => {
    document.documentElement.style.colorScheme = localStorage.theme ?? "";
    button.ariaPressed = isDark();
  };
  button.onclick = () => {
    if (isDark() !== system.matches) delete localStorage.theme;
    else localStorage.theme = isDark() ? "light" : "dark";
    apply();
  };
  system.onchange = apply;
  apply();
}

connection.addEventListener("trouble", ({ detail }) => {
  const notice = document.getElementById("notice");
  if (notice.textContent !== detail) notice.textContent = detail;
});
connection.addEventListener("user", ({ detail }) => {
  document.getElementById("user").textContent = detail.admin ? `${detail.user} (admin)` : detail.user;
});
addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.ctrlKey || event.metaKey || event.target.matches("input, select")) return;
  event.preventDefault();
  main.querySelector("input[type=search]")?.focus();
});
addEventListener("hashchange", navigate);
offerThemes(document.getElementById("theme"));
showTips(document.getElementById("tip"));
navigate();

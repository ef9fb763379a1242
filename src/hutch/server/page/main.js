import { api, setToken } from "./api.js";
import { $, coalesced, el, guarded, notify, reconcile, spent } from "./dom.js";
import { SandboxView, showState } from "./sandbox.js";

const POLL_INTERVAL = 3000;
const THEMES = ["auto", "light", "dark"];
let view = null;

const refresh = coalesced(async () => {
  const asked = view;
  try {
    const sandboxes = await api("GET", "sandboxes");
    reconcile($("sandboxes"), sandboxes, (sandbox) => sandbox.id, drawLink, updateLink);
    if (asked) {
      const open = sandboxes.find(({ id }) => id === asked.id) ?? (await api("GET", `sandboxes/${asked.id}`));
      if (asked === view) view.update(open);
    }
    if (!$("spec").length) $("spec").append(...(await api("GET", "specs")).map(drawSpec));
    showConnection("Connected", "idle");
  } catch (error) {
    if (error.status !== 404) return showConnection(error.status ? error.message : "Reconnecting…", "missing");
    notify(error.message);
    if (asked === view) location.hash = "";
  }
});

function drawSpec(spec) {
  return Object.assign(new Option(spec.title ?? spec.name, spec.name), { title: spec.description ?? "" });
}

function drawLink({ id, spec, key }) {
  const link = el("a", "", el("b", "", spec, " ", el("span", "", key ?? id)), el("span", "state"), el("span", "cost"));
  link.href = `#sandbox=${id}`;
  return link;
}

function updateLink(link, sandbox) {
  showState(link.children[1], sandbox);
  link.children[2].textContent = spent(sandbox.cost_usd, sandbox.tokens);
  link.ariaCurrent = sandbox.id === view?.id ? "page" : null;
}

function showConnection(text, state) {
  if ($("connection").textContent !== text) $("connection").textContent = text;
  $("connection").dataset.state = state;
}

function route() {
  const place = new URLSearchParams(location.hash.slice(1));
  if (place.has("token")) {
    setToken(place.get("token"));
    place.delete("token");
    history.replaceState(null, "", place.size ? `#${place}` : location.pathname);
  }
  const id = place.get("sandbox")?.match(/^\w+$/)?.[0];
  view?.leave();
  $("sandbox").hidden = !id;
  $("welcome").hidden = Boolean(id);
  document.title = "hutch";
  view = id ? new SandboxView(id, refresh) : null;
  if (view) $("message").focus();
  refresh();
}

function setTheme(theme) {
  document.documentElement.dataset.theme = theme;
  localStorage.setItem("hutch-theme", theme);
  $("theme").textContent = `Theme: ${theme}`;
}

$("theme").onclick = () => {
  setTheme(THEMES[(THEMES.indexOf(document.documentElement.dataset.theme) + 1) % THEMES.length]);
};
$("new").onsubmit = guarded(async () => {
  location.hash = `sandbox=${(await api("POST", "sandboxes", { spec: $("spec").value })).id}`;
}, $("new").lastElementChild);
addEventListener("hashchange", route);
document.addEventListener("visibilitychange", refresh);
setInterval(() => document.hidden || refresh(), POLL_INTERVAL);
setTheme(localStorage.getItem("hutch-theme") ?? "auto");
route();

// Search every version, from any page. What was found is only ever written as text.
"use strict";

const MOST_ADAPTERS = 50;
const MOST_VERSIONS = 5; // Of each adapter, unless it is the only one.
const MOST_OF_ONE = 200;

const root = new URL(".", document.currentScript.src);
const [form, box, found, tally, list, page] = ["search", "q", "found", "tally", "hits", "page"].map(
  (id) => document.getElementById(id),
);

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// The list is loaded at the first search, so that a large registry slows no page down.
let loading;
function load() {
  loading ??= new Promise((onload, onerror) => {
    document.head.append(element("script", { src: new URL("searched.js", root), onload, onerror }));
  });
  return loading;
}

function matches(terms) {
  // A version is matched whole, or support:1 would find support:10 and from:support:1 too.
  const words = terms.map((term) => (/[a-z].*:\d+$/.test(term) ? ` ${term} ` : term));
  return window.searched.flatMap(([name, folder, versions]) => {
    const hits = versions.filter(([number, verdict, facts, digest]) => {
      const text = ` ${name}:${number} ${verdict ?? ""} ${facts} `.toLowerCase();
      return words.every((word) => text.includes(word) || (word.length >= 6 && digest.startsWith(word)));
    });
    const rank = name.toLowerCase() === terms[0] ? 0 : name.toLowerCase().includes(terms[0]) ? 1 : 2;
    return hits.length ? [{ name, folder: new URL(folder, root), hits, rank }] : [];
  });
}

function card({ name, folder, hits }, most) {
  const rows = hits.slice(0, most).map(([number, verdict, facts]) =>
    element(
      "li",
      {},
      element("a", { href: new URL(`${number}.html`, folder) }, `${name}:${number}`),
      verdict ? element("span", { className: `badge ${verdict}` }, verdict) : "",
      element("span", { className: "quiet clipped" }, facts),
    ),
  );
  if (hits.length > most) {
    rows.push(element("li", { className: "quiet" }, `and ${count(hits.length - most, "other")}`));
  }
  const title = element("h2", {}, element("a", { href: new URL("index.html", folder) }, name));
  return element("section", { className: "card" }, title, element("ul", {}, ...rows));
}

const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

async function search() {
  if (box.value.trim()) await load();
  const terms = box.value.toLowerCase().split(/\s+/).filter(Boolean);
  const adapters = terms.length ? matches(terms).sort((a, b) => a.rank - b.rank) : [];
  const versions = adapters.reduce((sum, { hits }) => sum + hits.length, 0);
  const rest = adapters.length > MOST_ADAPTERS ? ` The first ${MOST_ADAPTERS} are shown.` : "";
  const summary = `${count(versions, "version")} of ${count(adapters.length, "adapter")}.${rest}`;
  const most = adapters.length === 1 ? MOST_OF_ONE : MOST_VERSIONS;
  [page.hidden, found.hidden] = [terms.length > 0, terms.length === 0];
  tally.textContent = !terms.length ? "" : versions ? summary : "Nothing matches.";
  list.replaceChildren(...adapters.slice(0, MOST_ADAPTERS).map((each) => card(each, most)));
}

form.hidden = false;
form.addEventListener("submit", (event) => {
  event.preventDefault();
  list.querySelector("a")?.focus();
});
box.addEventListener("input", search);
// Kept in the address, so that Back returns to the search, and it can be sent to someone.
box.addEventListener("change", () => {
  history.replaceState(null, "", box.value ? `?${new URLSearchParams({ q: box.value })}` : "?");
});
document.addEventListener("keydown", (event) => {
  if (event.key === "/" && event.target !== box && !event.ctrlKey && !event.metaKey) {
    event.preventDefault();
    box.focus();
  }
});
box.value = new URLSearchParams(location.search).get("q") ?? "";
search();

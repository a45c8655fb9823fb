// Keeps the `data-refreshes` parts of a page up to date. It changes them in place and announces nothing, so
// that the focus and a screen reader's position stay where they are.

const REFRESH_MS = 2000;
const ANSWER_MS = 10000;

const pause = document.querySelector("[data-pauses]");
const stale = document.querySelector("[data-stale]");
const partsOf = (page) => page.querySelectorAll("[data-refreshes]");

let isPaused = false;

pause.hidden = false;
pause.addEventListener("click", () => {
  isPaused = !isPaused;
  pause.textContent = isPaused ? "Resume updates" : "Pause updates";
});

while (true) {
  await new Promise((resolve) => setTimeout(resolve, REFRESH_MS));
  if (!isPaused && !document.hidden) tell(await refresh());
}

// Returns why it could not, if so.
async function refresh() {
  let response, page;
  try {
    response = await fetch(location.href, { redirect: "manual", signal: AbortSignal.timeout(ANSWER_MS) });
    page = new DOMParser().parseFromString(await response.text(), "text/html");
  } catch {
    return "The server does not answer.";
  }
  if (response.type === "opaqueredirect") return "You are signed out.";
  if (!response.ok) return page.querySelector(".intro")?.textContent ?? `The server answers ${response.status}.`;
  if (!isPaused) partsOf(page).forEach((part, index) => update(partsOf(document)[index], part));
  return "";
}

// An alert is read out each time that it is written, so that happens only when it changes.
function tell(cause) {
  const text = cause && `These figures are out of date. ${cause}`;
  if (stale.textContent !== text) stale.textContent = text;
  stale.hidden = !text;
}

function update(shown, fresh) {
  if (shown.isEqualNode(fresh)) return;
  if (!isLike(shown, fresh)) return hasFocus(shown) || shown.replaceWith(fresh);
  if (shown.nodeType !== Node.ELEMENT_NODE) return (shown.nodeValue = fresh.nodeValue);
  for (const name of shown.getAttributeNames()) if (!fresh.hasAttribute(name)) shown.removeAttribute(name);
  for (const { name, value } of fresh.attributes) shown.setAttribute(name, value);
  const [before, after] = [[...shown.childNodes], [...fresh.childNodes]];
  after.forEach((child, index) => (before[index] ? update(before[index], child) : shown.append(child)));
  for (const child of before.slice(after.length)) if (!hasFocus(child)) child.remove();
}

// A link that has the focus must go on leading where its user thinks it does.
function isLike(one, other) {
  return one.nodeName === other.nodeName && one.getAttribute?.("href") === other.getAttribute?.("href");
}

function hasFocus(node) {
  return node.contains(document.activeElement);
}

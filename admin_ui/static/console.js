// Conveniences for every page. All pages but the playground work without them.

const COPIED_MS = 2000;
const RESEND_MS = 3000;

for (const button of document.querySelectorAll("[data-copies]")) {
  button.addEventListener("click", async () => {
    const source = document.getElementById(button.dataset.copies);
    const label = button.querySelector("[aria-live]");
    label.textContent = (await copy(source)) ? "Copied" : "Selected";
    setTimeout(() => (label.textContent = "Copy"), COPIED_MS);
  });
}

async function copy(source) {
  try {
    await navigator.clipboard.writeText(source.textContent);
    return true;
  } catch {
    getSelection().selectAllChildren(source); // plain HTTP has no clipboard API
    return document.execCommand("copy");
  }
}

// A reload must not send the form again, and make a second key.
if (document.querySelector("[data-shown-once]")) history.replaceState(null, "");

// Nor must a double click.
for (const form of document.querySelectorAll("form[method=post]")) {
  let sentAt = -Infinity;
  form.addEventListener("submit", (event) => {
    if (event.timeStamp - sentAt < RESEND_MS) event.preventDefault();
    else sentAt = event.timeStamp;
  });
}

for (const form of document.querySelectorAll("form.filters")) {
  form.addEventListener("formdata", ({ formData }) => {
    for (const [name, value] of [...formData]) if (!value) formData.delete(name);
  });
}

// After Back, a page from the browser's back-forward cache still has the filters that led away from it.
// Where the page is loaded again, `autocomplete="off"` keeps the browser from restoring them.
addEventListener("pageshow", ({ persisted }) => {
  if (persisted) for (const form of document.querySelectorAll("form[method=get]")) form.reset();
});

for (const menu of document.querySelectorAll("details.menu")) {
  document.addEventListener("click", ({ target }) => {
    if (!menu.firstElementChild.contains(target)) menu.open = false;
  });
  menu.addEventListener("keydown", ({ key }) => {
    if (key !== "Escape") return;
    menu.open = false;
    menu.firstElementChild.focus();
  });
}

// What the playground keeps in this tab is for the session that typed it.
try {
  const { session } = document.body.dataset;
  if (session !== undefined && session !== sessionStorage.getItem("session")) {
    sessionStorage.clear();
    sessionStorage.setItem("session", session);
  }
} catch {
  // The browser allows no storage, so nothing was kept.
}

// On a phone, a row of tabs scrolls.
const tab = document.querySelector(".tabs [aria-current]");
tab?.parentElement.scrollTo({ left: tab.offsetLeft - innerWidth / 2 });

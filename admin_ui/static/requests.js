// What the playground's two scripts share. It is no module, since an import could not name its hash.
const playground = (() => {
  const RECORD_TRIES = 30;
  const RECORD_WAIT_MS = 200; // longer by as much with each try

  const form = document.querySelector(".playground");
  const problem = form.querySelector("[role=alert]");

  function showProblem(text) {
    problem.textContent = text;
    problem.hidden = !text;
  }

  function refusesOtherChoice() {
    const hasOther = [...document.querySelectorAll(".filters option:checked")].some((one) => !one.defaultSelected);
    if (hasOther) showProblem("Choose Apply first, to use the tenant and model that you have chosen.");
    return hasOther;
  }

  async function post(body) {
    const response = await fetch(form.dataset.chat, {
      method: "POST",
      headers: { "content-type": "application/json", "x-csrf-token": form.dataset.csrf },
      body: JSON.stringify({ model: form.dataset.model, ...body }),
    });
    if (!response.ok) throw new Error((await response.json()).error.message);
    return response;
  }

  // A reply that was stopped is settled a moment later. Until then, a link leads to its request.
  async function showBill(place, requestId) {
    const link = { href: `${form.dataset.requests}/${requestId}`, textContent: "Its cost is not known yet" };
    const pending = place.appendChild(Object.assign(document.createElement("div"), { className: "hint" }));
    for (let tries = 1; tries <= RECORD_TRIES && pending.isConnected; tries++) {
      const bill = await billOf(requestId).catch(() => null);
      if (bill) return pending.isConnected && (pending.outerHTML = bill);
      if (tries === 1) pending.append(Object.assign(document.createElement("a"), link));
      await new Promise((resolve) => setTimeout(resolve, tries * RECORD_WAIT_MS));
    }
  }

  async function billOf(requestId) {
    const response = await fetch(`${form.dataset.turns}/${requestId}`, { redirect: "manual" });
    return response.status === 200 ? response.text() : null;
  }

  // The tab's storage outlasts a reload and Apply. `console.js` empties it when the session has changed.
  function kept(name) {
    try {
      return JSON.parse(sessionStorage.getItem(name));
    } catch {
      return null;
    }
  }

  function keep(name, value) {
    try {
      sessionStorage.setItem(name, JSON.stringify(value));
    } catch {
      showProblem("This browser cannot store the latest of this, so a reload would lose it.");
    }
  }

  const fields = [...form.querySelectorAll("textarea, select, input:not([type=file])")];
  const typed = kept("typed") ?? {};
  for (const field of fields.filter(({ name }) => name in typed)) {
    const isOffered = !field.options || [...field.options].some(({ value }) => value === typed[field.name]);
    if (isOffered) field.value = typed[field.name];
  }

  function keepTyped() {
    keep("typed", { ...typed, ...Object.fromEntries(fields.map((one) => [one.name, one.value])) });
  }

  form.addEventListener("input", () => keepTyped());

  return { form, keep, keepTyped, kept, post, refusesOtherChoice, showBill, showProblem };
})();

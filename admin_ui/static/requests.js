// What the playground's two scripts share. It is no module, since an import could not name its hash.
const playground = (() => {
  const RECORD_TRIES = 10;
  const RECORD_WAIT_MS = 300;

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

  async function post(fields, signal) {
    const response = await fetch(form.dataset.chat, {
      method: "POST",
      signal,
      headers: { "content-type": "application/json", "x-csrf-token": form.dataset.csrf },
      body: JSON.stringify({ model: form.dataset.model, ...fields }),
    });
    if (!response.ok) throw new Error((await response.json()).error.message);
    return response;
  }

  // A reply that was stopped is settled a moment later.
  async function showBill(place, requestId) {
    for (let tries = 0; tries < RECORD_TRIES; tries++) {
      const response = await fetch(`${form.dataset.turns}/${requestId}`, { redirect: "manual" });
      if (response.status === 200) return place.insertAdjacentHTML("beforeend", await response.text());
      await new Promise((resolve) => setTimeout(resolve, RECORD_WAIT_MS));
    }
  }

  return { form, post, refusesOtherChoice, showBill, showProblem };
})();

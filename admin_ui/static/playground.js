const RECORD_TRIES = 10;
const RECORD_WAIT_MS = 300;

const form = document.querySelector(".playground");
const { message, send, stop, clear } = form.elements;
const log = form.querySelector(".turns");
const problem = form.querySelector("[role=alert]");

let conversation = [];
let running = null;

form.addEventListener("submit", (event) => {
  event.preventDefault();
  if (hasOtherChoice()) {
    problem.textContent = "Choose Apply first, to chat with the tenant and model that you have chosen.";
    problem.hidden = false;
  } else if (!running && message.value.trim()) {
    takeTurn(message.value);
  }
});
message.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  form.requestSubmit();
});
stop.addEventListener("click", () => running?.abort());
clear.addEventListener("click", () => {
  running?.abort();
  conversation = [];
  log.replaceChildren();
  problem.hidden = true;
});

function hasOtherChoice() {
  return [...document.querySelectorAll(".filters option:checked")].some((one) => !one.defaultSelected);
}

async function takeTurn(text) {
  const turns = conversation; // Clear may replace it meanwhile
  const question = { role: "user", content: text };
  const asked = addTurn("user", text);
  const answered = addTurn("assistant", "");
  const reply = answered.firstElementChild;
  let requestId = null;
  answered.classList.toggle("marked", Boolean(form.elements.breakpoint?.value));
  message.value = "";
  problem.hidden = true;
  setRunning(new AbortController(), answered);
  try {
    const response = await ask([...turns, question]);
    requestId = response.headers.get("x-request-id");
    for await (const event of eventsOf(response)) {
      if (event.error) throw new Error(event.error.message);
      const delta = event.choices[0]?.delta;
      reply.append(delta?.reasoning_content ?? "", delta?.content ?? "");
      log.scrollTop = log.scrollHeight;
    }
  } catch (error) {
    problem.textContent = error.message;
    problem.hidden = error.name === "AbortError";
  }
  if (requestId) {
    turns.push(question, { role: "assistant", content: reply.textContent });
  } else {
    asked.remove();
    answered.remove();
    message.value ||= text;
  }
  setRunning(null, answered);
  if (requestId) await showBill(answered, requestId);
}

async function ask(turns) {
  const { system, breakpoint, ttl, max_tokens, temperature } = form.elements;
  const messages = system.value.trim() ? [{ role: "system", content: system.value }, ...turns] : turns;
  if (breakpoint?.value) {
    const index = breakpoint.value === "system" ? 0 : messages.length - 1;
    if (breakpoint.value === "system" && messages[0].role !== "system") {
      throw new Error("The breakpoint is after the system prompt, which is empty.");
    }
    messages[index] = { ...messages[index], cache_control: { type: "ephemeral", ttl: ttl.value } };
  }
  const response = await fetch(form.dataset.chat, {
    method: "POST",
    signal: running.signal,
    headers: { "content-type": "application/json", "x-csrf-token": form.dataset.csrf },
    body: JSON.stringify({
      model: form.dataset.model,
      messages,
      stream: true,
      max_tokens: max_tokens.valueAsNumber,
      temperature: temperature.valueAsNumber,
      prompt_cache_options: { mode: "explicit" }, // only the chosen breakpoint buys a lease
    }),
  });
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

async function* eventsOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const events = (unread + part.value).split("\n\n");
    unread = events.pop();
    yield* events
      .filter((one) => one.startsWith("data: {"))
      .map((one) => JSON.parse(one.slice("data: ".length)));
  }
}

// A reply that was stopped is settled a moment later.
async function showBill(turn, requestId) {
  for (let tries = 0; tries < RECORD_TRIES; tries++) {
    const response = await fetch(`${form.dataset.turns}/${requestId}`, { redirect: "manual" });
    if (response.status === 200) {
      turn.insertAdjacentHTML("beforeend", await response.text());
      log.scrollTop = log.scrollHeight;
      return;
    }
    await new Promise((resolve) => setTimeout(resolve, RECORD_WAIT_MS));
  }
}

function addTurn(role, text) {
  const turn = Object.assign(document.createElement("div"), { className: `turn ${role}` });
  turn.append(Object.assign(document.createElement("p"), { textContent: text, dir: "auto" }));
  return log.appendChild(turn);
}

function setRunning(controller, turn) {
  running = controller;
  turn.ariaBusy = String(Boolean(running));
  if ([send, stop].includes(document.activeElement)) message.focus();
  send.hidden = Boolean(running);
  stop.hidden = !running;
}

const SHOWN_NUMBERS = 6;

const { form, keep, kept, post, refusesOtherChoice, showBill, showProblem } = playground;
const results = form.querySelector(".results");
const storedAs = `request of ${form.dataset.tenant} to ${form.dataset.model}`;

if (kept(storedAs)) showBill(results, kept(storedAs));

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  if (refusesOtherChoice()) return;
  const { query, texts, dimensions, truncate, send } = form.elements;
  const lines = texts.value.split("\n").filter((line) => line.trim());
  const own = query
    ? { query: query.value, documents: lines }
    : { input: lines, dimensions: dimensions.valueAsNumber || null };
  showProblem("");
  send.disabled = true;
  try {
    const answer = await (await post({ ...own, truncate: truncate.value === "true" })).json();
    results.replaceChildren(query ? ranking(answer, lines) : vectors(answer, lines));
    keep(storedAs, answer.id);
    await showBill(results, answer.id);
  } catch (error) {
    showProblem(error.message);
  }
  send.disabled = false;
});

function ranking(answer, lines) {
  const rows = answer.results.map((one) => [lines[one.index], one.relevance_score.toPrecision(4)]);
  return table(["Document, best first", "Score"], rows);
}

function vectors(answer, lines) {
  const first = answer.data[0].embedding;
  const rows = answer.data.map(({ index, embedding }) => [
    lines[index],
    embedding.slice(0, SHOWN_NUMBERS).map((one) => one.toFixed(3)).join(", ") + (embedding.length > SHOWN_NUMBERS ? ", …" : ""),
    (dot(first, embedding) / Math.sqrt(dot(first, first) * dot(embedding, embedding))).toFixed(3),
  ]);
  return table(["Text", `Vector of ${first.length}`, "Cosine with the first"], rows);
}

function dot(one, other) {
  return one.reduce((sum, value, index) => sum + value * other[index], 0);
}

function table(headings, rows) {
  const element = document.createElement("table");
  const addRow = (section, tag, texts) => {
    const cells = texts.map((textContent) => Object.assign(document.createElement(tag), { textContent, dir: "auto" }));
    cells.at(-1).className = "num";
    section.insertRow().append(...cells);
  };
  addRow(element.createTHead(), "th", headings);
  const body = element.createTBody();
  for (const row of rows) addRow(body, "td", row);
  return element;
}

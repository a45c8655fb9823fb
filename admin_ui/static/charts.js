// Draws each chart. Names and figures come from its table, so the two cannot disagree.

const TICK_WIDTH = 110;

const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

// Plotly reads tags in its text.
const asText = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

function traces(chart, table) {
  const rows = [...table.tBodies[0].rows];
  return chart.y.map((y, index) => {
    const color = colour(`series-${chart.colours[index]}`);
    const name = asText(table.tHead.rows[0].cells[index + 1].textContent);
    const isAlone = (value, at) => value !== null && y[at - 1] == null && y[at + 1] == null;
    const marks =
      chart.kind === "bars"
        ? { type: "bar", marker: { color } }
        : {
            mode: "lines+markers",
            line: { color, width: 2 },
            marker: {
              size: y.map((value, at) => (isAlone(value, at) ? 7 : 0)),
              opacity: 1,
              line: { width: 0 },
            },
          };
    const hovertext = rows.map((row) => `${name}: ${asText(row.cells[index + 1].textContent)}`);
    return { ...marks, x: rows.map((row) => row.cells[0].textContent), y, hovertext, hoverinfo: "text" };
  });
}

function ticks(chart, table, width) {
  const step = Math.ceil((chart.ticks.length * TICK_WIDTH) / width);
  const shown = [...chart.ticks.keys()].filter((at) => at % step === Math.floor(step / 2));
  return {
    type: "category",
    range: [-0.5, chart.ticks.length - 0.5],
    tickangle: 0,
    tickvals: shown.map((at) => table.tBodies[0].rows[at].cells[0].textContent),
    ticktext: shown.map((at) => chart.ticks[at]),
  };
}

function draw(element) {
  const chart = JSON.parse(element.dataset.chart);
  const plot = element.querySelector(".plot");
  const table = element.querySelector("table");
  const peak = Math.max(...chart.y.flat());
  const scale = {
    count: { tickformat: "~s", ...(peak < 5 && { dtick: 1 }) },
    share: { tickformat: ".0%", range: [0, 1.02] },
    ms: { tickformat: ",~r", ticksuffix: " ms" },
    money: { tickformat: peak > 0.05 && peak < 3 ? ".2f" : ",~r", tickprefix: chart.symbol },
  }[chart.unit];
  const axis = {
    fixedrange: true,
    automargin: true,
    gridcolor: colour("line"),
    zerolinecolor: colour("line"),
  };
  const layout = {
    barmode: "stack",
    bargap: 0.25,
    showlegend: false,
    hovermode: "x unified",
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    margin: { l: 8, r: 8, t: 8, b: 28, pad: 6 },
    font: { family: getComputedStyle(plot).fontFamily, size: 11, color: colour("muted") },
    hoverlabel: { bgcolor: colour("surface"), bordercolor: colour("edge"), font: { color: colour("text") } },
    xaxis: { ...axis, ...ticks(chart, table, plot.clientWidth), showgrid: false, showspikes: false },
    yaxis: { ...axis, ...scale, rangemode: "tozero", nticks: 6 },
  };
  Plotly.react(plot, traces(chart, table), layout, { displayModeBar: false, responsive: true });
}

function drawAll() {
  document.querySelectorAll("[data-chart]").forEach(draw);
}

drawAll();
addEventListener("resize", drawAll); // the width decides how many ticks fit
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawAll);

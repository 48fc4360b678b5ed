const NARROW = 480, RELOAD_MS = 5000, SILENT_MS = 60000, MOST_ROWS = 500;

// Vega, Vega-Lite and Vega-Embed are in the page, gzipped and in Base64.
async function loadVega() {
  const packed = document.getElementById("vega").textContent;
  if (!packed) return; // The page has no charts.
  const bytes = Uint8Array.from(atob(packed), character => character.charCodeAt(0));
  const stream = new Response(bytes).body.pipeThrough(new DecompressionStream("gzip"));
  const script = document.createElement("script");
  script.textContent = await new Response(stream).text();
  document.head.append(script);
  script.remove();
}

// The specification, laid out for the room that the chart has.
function fitted(chart) {
  const spec = JSON.parse(chart.dataset.spec), width = chart.clientWidth;
  if (spec.autosize === "pad") return spec; // A picture has one size, and scrolls.
  spec.width = width;
  if (width < NARROW) {
    const columns = spec.params ? 1 : 2; // Only a chart with long names has parameters.
    Object.assign(spec.config.legend, {orient: "bottom", columns, symbolLimit: 0});
    spec.config.axisQuantitative.tickCount = 4;
    spec.config.axisQuantitative.labelOverlap = true;
  }
  return spec;
}

async function drawCharts() {
  const actions = {export: true, source: false, compiled: false, editor: false};
  for (const chart of document.querySelectorAll(".chart")) {
    // `ast` interprets Vega's expressions, so that the page can forbid eval.
    const options = {mode: "vega-lite", renderer: "svg", ast: true, actions, scaleFactor: 3, downloadFileName: chart.id};
    try {
      chart.view?.finalize();
      chart.view = (await vegaEmbed(chart, fitted(chart), options)).view;
      const picture = chart.querySelector("svg.marks");
      picture.setAttribute("role", "img");
      picture.setAttribute("aria-label", chart.dataset.description);
    } catch (error) {
      chart.textContent = `This chart could not be drawn: ${error.message}`;
      console.error(chart.id, error);
    }
  }
  document.body.dataset.drawn = innerWidth;
}

// A chart's numbers as a table, which is filled when it is first opened.
function fillTable(details) {
  const spec = JSON.parse(details.closest("figure").querySelector(".chart").dataset.spec);
  const rows = [spec, ...(spec.layer ?? [])].map(part => part.data?.values ?? [])
    .reduce((most, own) => own.length > most.length ? own : most);
  const fields = Object.keys(rows[0] ?? {}).filter(field => !["dark", "text"].includes(field));
  const table = details.querySelector("table"), head = table.insertRow();
  for (const field of fields) head.appendChild(document.createElement("th")).textContent = field;
  for (const row of rows.slice(0, MOST_ROWS)) {
    const line = table.insertRow();
    for (const field of fields) line.insertCell().textContent = row[field] ?? "";
  }
  if (rows.length > MOST_ROWS) table.createCaption().textContent = `The first ${MOST_ROWS} of ${rows.length} rows.`;
}

for (const details of document.querySelectorAll("details.numbers")) {
  details.addEventListener("toggle", () => fillTable(details), {once: true});
}

if (document.body.dataset.live) {
  // The run touches this file four times a minute, even in the middle of a round.
  const silent = Date.now() - Date.parse(document.lastModified) > SILENT_MS;
  document.getElementById("running").hidden = silent;
  document.getElementById("silent").hidden = !silent;
  // A reader who has opened a table or a menu is not interrupted.
  setInterval(() => document.querySelector("details[open]") || location.reload(), RELOAD_MS);
}

// If Vega cannot be loaded, each chart says that it could not be drawn.
let drawing = loadVega().catch(console.error).then(drawCharts), drawnFor = innerWidth, timer;
addEventListener("resize", () => {
  clearTimeout(timer);
  timer = setTimeout(() => {
    if (drawnFor !== innerWidth) drawing = drawing.then(drawCharts);
    drawnFor = innerWidth;
  }, 200);
});

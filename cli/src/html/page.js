"use strict";
const { title, explanation, code, listings } = JSON.parse(document.getElementById("data").textContent);
const { regions, plan, refusals } = explanation;
const byId = (id) => document.getElementById(id);
const ROW = 28; // pixels, as in the style sheet
const GUTTER = 100;

function make(tag, className, ...children) {
  const element = document.createElement(tag);
  element.className = className;
  children.flat().forEach((child) => element.append(child));
  return element;
}

function draw(tag, attributes) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  Object.entries(attributes).forEach(([name, value]) => element.setAttribute(name, value));
  return element;
}

function time(ns) {
  if (ns == null) return "";
  if (ns < 1e3) return `${ns.toFixed(0)} ns`;
  return ns < 1e6 ? `${(ns / 1e3).toFixed(1)} µs` : `${(ns / 1e6).toFixed(2)} ms`;
}

const overFloor = (ns, floor) => (ns == null ? "" : `${(ns / floor).toFixed(1)}×`);
const number = (text) => make("td", "number", text);
const cell = (...children) => make("td", "", ...children);
const timeOf = (region) => region.choice?.time_ns ?? 0;
const kernelsOf = (region) =>
  region.arms.flatMap((arm) => arm.standings).filter((standing) => standing.chosen).flatMap((standing) => standing.kernels);
const kernelNames = (region) => [...new Set(kernelsOf(region).map((kernel) => kernel.name))].join(", ");
const total = regions.reduce((sum, region) => sum + timeOf(region), 0);

// A heading that starts with ">" is of a column of numbers.
function table(headings, rows) {
  const heads = headings.map((text) => make("th", text.startsWith(">") ? "number" : "", text.replace(">", "")));
  return make("table", "", make("tr", "", heads), rows);
}

function bar(fraction) {
  const element = make("div", "bar");
  element.style.width = `${100 * (fraction || 0)}%`;
  return element;
}

function selects(element, position) {
  element.tabIndex = 0;
  element.addEventListener("click", () => select(position));
  element.addEventListener("keydown", (event) => event.key === "Enter" && select(position));
  return element;
}

// The regions run from top to bottom, and an arc joins each to those that it reads.
function showGraph() {
  const longest = regions.reduce((most, region) => Math.max(most, timeOf(region)), 0);
  const svg = draw("svg", { width: GUTTER + 10, height: regions.length * ROW });
  const y = (position) => (position + 0.5) * ROW;
  const rows = regions.map((region, to) => {
    for (const from of region.reads) {
      const x = GUTTER - Math.min(GUTTER * 1.3, 24 * Math.log2(to - from));
      const d = `M${GUTTER} ${y(from)}C${x} ${y(from)} ${x} ${y(to)} ${GUTTER} ${y(to)}`;
      svg.append(draw("path", { d, "data-from": from, "data-to": to }));
    }
    const device = region.choice?.device ?? "";
    svg.append(draw("circle", { cx: GUTTER, cy: y(to), r: 4, class: device }));
    const row = make("div", `region ${device}`, make("span", "faint", `${to}`), make("span", "", region.ops),
      make("span", "faint", make("span", "device", device), " ", kernelNames(region)),
      make("span", "number", time(region.choice?.time_ns)), make("div", "", bar(timeOf(region) / longest)));
    return selects(row, to);
  });
  byId("graph").append(make("div", "flow", svg, rows));
  return rows;
}

function showTime() {
  const groups = new Map();
  regions.forEach((region, position) => {
    const key = `${region.choice?.device_name} ${region.pattern}`;
    if (!groups.has(key)) groups.set(key, { position, region, count: 0, ns: 0 });
    groups.get(key).count += 1;
    groups.get(key).ns += timeOf(region);
  });
  const rows = [...groups.values()].sort((a, b) => b.ns - a.ns).map(({ position, region, count, ns }) => {
    const row = make("tr", region.choice?.device ?? "", cell(region.ops, make("div", "faint", region.outputs.join(", "))),
      number(`${count}`), number(time(ns || null)), number(overFloor(region.choice?.time_ns, region.choice?.floor_ns)),
      cell(ns ? `${((100 * ns) / total).toFixed(1)}%` : "not measured", bar(ns / total)));
    row.dataset.position = position;
    return selects(row, position);
  });
  byId("time").append(make("p", "faint", "The tuner's times, each kernel alone. Regions that are alike are counted together."),
    table(["Region", ">Count", ">Time", ">Over floor", "Share"], rows));
  return rows;
}

function showRefusals() {
  const items = refusals.map((refusal) => make("li", "", refusal));
  byId("refusals").append(items.length ? make("ul", "", items) : make("p", "", "No fusion was refused."));
  return items;
}

function armRows(region) {
  return region.arms.flatMap((arm, position) => {
    const kind = position ? "kernel" : "primitive";
    const what = [`${arm.kernel_count} ${kind}${arm.kernel_count === 1 ? "" : "s"}`, ...arm.adopted].join(", ");
    return (arm.standings.length ? arm.standings : [{}]).map((standing) =>
      make("tr", standing.chosen ? "chosen" : "", cell(`${position}`), cell(what), cell(arm.gate), cell(standing.device ?? ""),
        standing.time_ns == null ? cell(standing.dismissal ?? "not measured") : number(time(standing.time_ns)),
        number(overFloor(standing.time_ns, region.choice?.floor_ns))));
  });
}

function candidates(kernel) {
  const words = (value) => (typeof value === "string" ? value : Object.keys(value)[0]).replaceAll("_", " ");
  const cause = (outcome) => (typeof outcome === "string" ? "" : `: ${Object.values(outcome)[0]}`);
  const heading = make("h3", "", `Candidates for ${kernel.ops}`);
  if (!kernel.record?.candidates.length) {
    return [heading, make("p", "faint", `${kernel.name}, by the cost model (${words(kernel.record?.stop ?? "untuned")})`)];
  }
  const rows = kernel.record.candidates.map(({ name, outcome, time: timing, samples }) =>
    make("tr", outcome === "won" ? "chosen" : "", cell(name), number(time(timing?.ns)),
      cell(timing ? `${samples}, by ${timing.clock}` : ""), cell(words(outcome) + cause(outcome))));
  return [heading, table(["Schedule", ">Time", "Samples", "Outcome"], rows)];
}

const listing = (heading, text) => make("details", "", make("summary", "", heading), make("pre", "", text));

function select(position) {
  const region = regions[position];
  const { choice } = region;
  document.querySelectorAll(".selected, .lit").forEach((element) => element.classList.remove("selected", "lit"));
  document.querySelectorAll(`path[data-from="${position}"], path[data-to="${position}"]`).forEach((path) => path.classList.add("lit"));
  graphRows[position].classList.add("selected");
  document.querySelector(`tr[data-position="${position}"]`)?.classList.add("selected");
  byId("detail").replaceChildren(
    make("h2", "", `Region ${position}: ${region.ops}`),
    make("p", "faint", `at ${region.origin}`),
    make("p", "", `${region.inputs.join(", ")} → ${region.outputs.join(", ")}`),
    make("p", "", choice ? `On ${choice.device_name}, where its floor is ${time(choice.floor_ns)}.` : "Not planned."),
    table(["Arm", "Runs as", "Gate", "Device", ">Time", ">Over floor"], armRows(region)),
    ...kernelsOf(region).flatMap(candidates),
    listing("Primitives", region.pattern),
    ...code[position].map((index) => listing("Generated code", listings[index])),
    make("p", "faint", choice ? `Structure key ${choice.key}` : ""));
}

function showView(name) {
  document.querySelectorAll(".view").forEach((view) => (view.hidden = view.id !== name));
  document.querySelectorAll("nav button").forEach((button) => button.setAttribute("aria-pressed", button.dataset.view === name));
}

function filter(text) {
  const lacks = (words) => !words.toLowerCase().includes(text.toLowerCase());
  const misses = regions.map((region) => lacks(`${region.ops} ${region.origin} ${kernelNames(region)}`));
  graphRows.forEach((row, position) => row.classList.toggle("dimmed", misses[position]));
  graphRows[misses.indexOf(false)]?.scrollIntoView({ block: "nearest" });
  timeRows.forEach((row) => (row.hidden = misses[row.dataset.position]));
  refusalItems.forEach((item) => (item.hidden = lacks(item.textContent)));
}

document.title = `${title} · Pleach`;
byId("title").textContent = title;
byId("summary").textContent = [
  `${regions.length} regions`,
  ...(plan ? [`${plan.launches} launches`, `${(plan.peak_bytes / 2 ** 20).toFixed(1)} MiB of working memory`] : []),
  ...(total ? [`${time(total)} in measured kernels`] : []),
  ...Object.entries(plan?.sizes ?? {}).map(([name, size]) => `${name} = ${size}`),
].join(" · ");
const [graphRows, timeRows, refusalItems] = [showGraph(), showTime(), showRefusals()];
document.querySelectorAll("nav button").forEach((button) => button.addEventListener("click", () => showView(button.dataset.view)));
byId("filter").addEventListener("input", (event) => filter(event.target.value));
showView("graph");
if (regions.length) select(Number(timeRows[0].dataset.position));

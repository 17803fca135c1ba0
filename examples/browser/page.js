import start, { Encoder } from "./encoder.js";
import { Tokenizer } from "./tokenizers.min.mjs";

// `?model=FOLDER` takes the files from another place.
const FOLDER =
  new URLSearchParams(location.search).get("model") ??
  "https://huggingface.co/Xenova/all-MiniLM-L6-v2/resolve/main";
const MAX_TOKENS = 256;

const [form, button, bar, table, status, text, device] = [
  "form", "button", "progress", "table", "#status", "#sentences", "#device",
].map((selector) => document.querySelector(selector));

let tokenizer, model, opened;

// Without a `share` of the work done, the bar shows only that work is under way.
function report(message, share) {
  status.textContent = message;
  if (Number.isFinite(share)) bar.value = share;
  else bar.removeAttribute("value");
}

async function download(name) {
  const response = await fetch(`${FOLDER}/${name}`);
  if (!response.ok) throw new Error(`${response.url} gave the status ${response.status}`);
  let received = 0;
  const counter = new TransformStream({
    transform(chunk, output) {
      received += chunk.length;
      const share = received / response.headers.get("Content-Length");
      report(`Fetching ${name}: ${(received / 1e6).toFixed(1)} MB`, share);
      output.enqueue(chunk);
    },
  });
  return new Response(response.body.pipeThrough(counter));
}

async function encoderFor(choice) {
  if (!("Suspending" in WebAssembly)) {
    throw new Error("This browser lacks WebAssembly's JavaScript Promise Integration.");
  }
  const json = async (name) => (await download(name)).json();
  tokenizer ??= new Tokenizer(await json("tokenizer.json"), await json("tokenizer_config.json"));
  model ??= new Uint8Array(await (await download("onnx/model.onnx")).arrayBuffer());
  if (opened?.choice !== choice) {
    report("Compiling the model");
    await start();
    opened?.encoder.free();
    opened = undefined;
    opened = { choice, encoder: await Encoder.open(model, choice) };
  }
  return opened.encoder;
}

async function embed(encoder, sentences) {
  // A sentence that is too long is cut, but keeps the token that ends it.
  const cut = (ids) => [...ids.slice(0, Math.min(ids.length, MAX_TOKENS) - 1), ids.at(-1)];
  const rows = sentences.map((sentence) => cut(tokenizer.encode(sentence).ids));
  const length = Math.max(...rows.map((row) => row.length));
  const tokens = new BigInt64Array(rows.length * length);
  rows.forEach((row, at) => tokens.set(row.map(BigInt), at * length));
  const all = await encoder.embed(tokens, rows.length);
  const width = all.length / rows.length;
  const vectors = rows.map((_, at) => all.subarray(at * width, (at + 1) * width));
  dispatchEvent(new CustomEvent("embedded", { detail: { tokens, vectors } }));
  return vectors;
}

function show(sentences, vectors) {
  const dot = (a, b) => a.reduce((sum, element, at) => sum + element * b[at], 0);
  const cell = (row, tag, textContent) =>
    row.appendChild(Object.assign(document.createElement(tag), { textContent }));
  const [head, body] = [table.createTHead().insertRow(), table.createTBody()];
  ["", ...sentences.map((_, at) => at + 1)].forEach((title) => cell(head, "th", title));
  vectors.forEach((a, at) => {
    const row = body.insertRow();
    cell(row, "th", `${at + 1}. ${sentences[at]}`);
    for (const b of vectors) {
      const cosine = dot(a, b) / Math.sqrt(dot(a, a) * dot(b, b));
      cell(row, "td", cosine.toFixed(2)).style.background = `rgb(60 150 90 / ${0.7 * cosine})`;
    }
  });
}

async function compare() {
  const sentences = text.value.split("\n").filter((line) => line.trim());
  if (!sentences.length) throw new Error("There is no sentence.");
  const encoder = await encoderFor(device.value);
  report("Running the model");
  const began = performance.now();
  const vectors = await embed(encoder, sentences);
  show(sentences, vectors);
  report(`Done in ${(performance.now() - began).toFixed(0)} ms, with ${encoder.devices().join(" and ")}.`);
}

form.onsubmit = async (event) => {
  event.preventDefault();
  table.replaceChildren();
  [button.disabled, bar.hidden, status.className] = [true, false, ""];
  await compare().catch((error) => {
    status.className = "failed";
    report(error.message);
  });
  [button.disabled, bar.hidden] = [false, true];
};

import { compute } from "./compute.js";

const POINTS = 321;
const [LEFT, RIGHT, BOTTOM, TOP] = [-4, 4, -1.5, 3.5];
const UNIT = 40; // pixels
const across = (x) => (x - LEFT) * UNIT;
const down = (y) => (TOP - y) * UNIT;

function figure(name, x, value, slope) {
  const curve = (kind, y) => {
    const points = Array.from(x, (at, i) => `${across(at)},${down(y[i])}`);
    return `<polyline class="${kind}" points="${points.join(" ")}"/>`;
  };
  const labels = [
    ...[-3, -2, -1, 1, 2, 3].map((at) => `<text x="${across(at)}" y="${down(BOTTOM) - 5}" text-anchor="middle">${at}</text>`),
    ...[-1, 1, 2, 3].map((at) => `<text x="16" y="${down(at) + 4}" text-anchor="end">${at}</text>`),
  ];
  return `<figure><figcaption>${name}</figcaption>
    <svg viewBox="0 0 ${across(RIGHT)} ${down(BOTTOM)}" role="img" aria-label="${name} and its slope">
      <path d="M0 ${down(0)} H${across(RIGHT)} M${across(0)} 0 V${down(BOTTOM)}" stroke="#bbb"/>
      ${labels.join("")}${curve("slope", slope)}${curve("value", value)}
    </svg></figure>`;
}

async function draw() {
  const adapter = await navigator.gpu?.requestAdapter();
  if (!adapter) throw new Error("This browser has no WebGPU adapter.");
  const response = await fetch("activations.wgsl");
  if (!response.ok) throw new Error("activations.wgsl is missing: see the top of index.html.");
  const code = await response.text();
  const device = await adapter.requestDevice();
  const module = device.createShaderModule({ code });

  const x = Float32Array.from({ length: POINTS }, (_, i) => LEFT + ((RIGHT - LEFT) * i) / (POINTS - 1));
  for (const [, name] of code.matchAll(/^fn nl_(\w+)_derivative_main/gm)) {
    const value = await compute(device, module, `nl_${name}_main`, [x]);
    const slope = await compute(device, module, `nl_${name}_derivative_main`, [x]);
    document.querySelector("main").insertAdjacentHTML("beforeend", figure(name, x, value, slope));
  }
  return `Computed by the exported shaders on ${adapter.info.vendor} ${adapter.info.architecture}.`;
}

document.querySelector("#status").textContent = await draw().catch((error) => error.message);

// Compiles WGSL files with Dawn, the WebGPU of Chrome. Unlike wgpu, it enforces the rule that
// barriers and plane operations sit in uniform control flow.

import { readFileSync } from 'node:fs';
import { createRequire } from 'node:module';

const [toolFolder, ...files] = process.argv.slice(2);
const { create } = await import(createRequire(`${toolFolder}/`).resolve('webgpu'));
const gpu = create(['backend=null']);
const device = await (await gpu.requestAdapter()).requestDevice({ requiredFeatures: ['subgroups'] });

async function errorsOf(code) {
  device.pushErrorScope('validation');
  // CubeCL adds this line itself only when it is built for a browser.
  const needsDirective = code.includes('subgroup') && !code.includes('enable subgroups');
  device.createShaderModule({ code: needsDirective ? `enable subgroups;${code}` : code });
  return (await device.popErrorScope())?.message;
}

const divergent = `@compute @workgroup_size(8) fn main(@builtin(local_invocation_index) unit: u32) {
  if unit > 3 { workgroupBarrier(); }
}`;
if (!(await errorsOf(divergent))?.includes('uniform')) throw new Error('Dawn accepts a divergent barrier');

let faults = 0;
for (const file of files) {
  const errors = await errorsOf(readFileSync(file, 'utf8'));
  if (errors) {
    console.log(`${file}: ${errors}`);
    faults += 1;
  }
}
console.log(`${files.length} shaders, ${faults} faults`);
process.exit(faults > 0 || files.length === 0 ? 1 : 0);

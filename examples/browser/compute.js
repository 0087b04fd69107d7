// Run an exported entry point. `inputs` are typed arrays, and `cols` is the row length of softmax and its kin.
export async function compute(device, module, entryPoint, inputs, { cols, outputs = inputs[0].length } = {}) {
  const upload = (data, usage) => {
    const buffer = device.createBuffer({ size: data.byteLength, usage: usage | GPUBufferUsage.COPY_DST });
    device.queue.writeBuffer(buffer, 0, data);
    return buffer;
  };
  const size = 4 * outputs;
  const result = device.createBuffer({ size, usage: GPUBufferUsage.STORAGE | GPUBufferUsage.COPY_SRC });
  const readable = device.createBuffer({ size, usage: GPUBufferUsage.MAP_READ | GPUBufferUsage.COPY_DST });
  const buffers = [...inputs.map((data) => upload(data, GPUBufferUsage.STORAGE)), result];
  if (cols) buffers.push(upload(new Uint32Array([cols]), GPUBufferUsage.UNIFORM));

  const pipeline = await device.createComputePipelineAsync({ layout: "auto", compute: { module, entryPoint } });
  const entries = buffers.map((buffer, binding) => ({ binding, resource: { buffer } }));
  const encoder = device.createCommandEncoder();
  const pass = encoder.beginComputePass();
  pass.setPipeline(pipeline);
  pass.setBindGroup(0, device.createBindGroup({ layout: pipeline.getBindGroupLayout(0), entries }));
  pass.dispatchWorkgroups(Math.ceil(Math.max(outputs, inputs[0].length) / (cols ?? 64)));
  pass.end();
  encoder.copyBufferToBuffer(result, 0, readable, 0, size);
  device.queue.submit([encoder.finish()]);

  await readable.mapAsync(GPUMapMode.READ);
  const values = new Float32Array(readable.getMappedRange().slice(0));
  for (const buffer of [...buffers, readable]) buffer.destroy();
  return values;
}

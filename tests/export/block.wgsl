// The linear parts of one block of a Llama. The test declares the model's sizes, and the exported shaders do the rest.
// Each entry point reads a and b, and gives each value of y an invocation.

@group(0) @binding(0) var<storage, read> a: array<f32>;
@group(0) @binding(1) var<storage, read> b: array<f32>;
@group(0) @binding(2) var<storage, read_write> y: array<f32>;

// Adds a times the transpose of b to y.
@compute @workgroup_size(64)
fn linear(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x >= arrayLength(&y) { return; }
    let inputs = arrayLength(&a) / tokens;
    let outputs = arrayLength(&y) / tokens;
    var sum = 0.0;
    for (var i = 0u; i < inputs; i++) { sum += a[id.x / outputs * inputs + i] * b[id.x % outputs * inputs + i]; }
    y[id.x] += sum;
}

// Turns the heads in a by the angles in b.
@compute @workgroup_size(64)
fn rotate(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x >= arrayLength(&y) { return; }
    let half = head_size / 2u;
    let angle = b[id.x / (arrayLength(&y) / tokens) * half + id.x % half];
    var partner: f32;
    if id.x % head_size < half { partner = -a[id.x + half]; } else { partner = a[id.x - half]; }
    y[id.x] = a[id.x] * cos(angle) + partner * sin(angle);
}

// The products of the queries in a and the keys in b, by head, query and key.
@compute @workgroup_size(64)
fn scores(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x >= arrayLength(&y) { return; }
    let head = id.x / (tokens * tokens);
    let query = (id.x / tokens % tokens * heads + head) * head_size;
    let key = (id.x % tokens * key_heads + head / (heads / key_heads)) * head_size;
    for (var i = 0u; i < head_size; i++) { y[id.x] += a[query + i] * b[key + i]; }
}

// The values in b, weighted by the probabilities in a, by token and head.
@compute @workgroup_size(64)
fn attend(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x >= arrayLength(&y) { return; }
    let head = id.x / head_size % heads;
    let row = (head * tokens + id.x / (heads * head_size)) * tokens;
    let value = head / (heads / key_heads) * head_size + id.x % head_size;
    for (var t = 0u; t < tokens; t++) { y[id.x] += a[row + t] * b[t * key_heads * head_size + value]; }
}

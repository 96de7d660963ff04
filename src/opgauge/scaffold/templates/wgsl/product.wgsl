// Each workgroup computes a 16 x 16 tile of a matrix product, through tiles of its operands in workgroup memory.
// As it stands, `a` is [..., m, k] and `b` is [..., k, n], and the one with fewer matrices is repeated.
var<workgroup> a_tile: array<array<f32, 16>, 16>;
var<workgroup> b_tile: array<array<f32, 16>, 16>;

@compute @workgroup_size(16, 16)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_id) thread: vec3<u32>) {
    let tile = id.y * 65535u + id.x;
    let across = (params.n + 15u) / 16u;
    let down = (params.m + 15u) / 16u;
    let batch = tile / (across * down);
    if batch >= max(params.aBatches, params.bBatches) {
        return;
    }
    let row = tile / across % down * 16u + thread.y;
    let column = tile % across * 16u + thread.x;
    let a_row = (batch % params.aBatches * params.m + row) * params.k;
    let b_column = batch % params.bBatches * params.k * params.n + column;

    // A thread past the edge loads zeros, since a browser refuses a barrier that only some threads reach.
    var sum = 0.0;
    for (var start = 0u; start < params.k; start += 16u) {
        let a_k = start + thread.x;
        let b_k = start + thread.y;
        a_tile[thread.y][thread.x] = select(0.0, f32(a[a_row + a_k]), row < params.m && a_k < params.k);
        b_tile[thread.y][thread.x] = select(0.0, f32(b[b_column + b_k * params.n]), column < params.n && b_k < params.k);
        workgroupBarrier();
        for (var k = 0u; k < 16u; k++) {
            sum += a_tile[thread.y][k] * b_tile[k][thread.x];
        }
        workgroupBarrier();
    }
    if row < params.m && column < params.n {
        result[(batch * params.m + row) * params.n + column] = Result(sum);
    }
}

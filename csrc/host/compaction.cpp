// Moves the KV of accepted paths to consecutive slots. See vllm_ddtree/ops/compaction.

#include <algorithm>
#include <cstdint>
#include <cstring>

namespace {

// A row of CacheTable.rows. Strides and content are in bytes.
struct Layer {
  char* base;
  int64_t block_stride, slot_stride, head_stride, content, num_heads, block_size, group;

  char* entry(int64_t slot) const {
    return base + slot / block_size * block_stride + slot % block_size * slot_stride;
  }
};
static_assert(sizeof(Layer) == 8 * sizeof(int64_t));

}  // namespace

extern "C" void compact_kv(const Layer* layers, int64_t num_layers, const int64_t* slot_mappings,
                           int64_t group_stride, const int32_t* query_start_loc,
                           const int32_t* source_rows, const int32_t* num_sampled,
                           int64_t num_reqs) {
  for (const Layer* layer = layers; layer != layers + num_layers; ++layer) {
    const int64_t* slots = slot_mappings + layer->group * group_stride;
    for (int64_t req = 0; req < num_reqs; ++req) {
      const int32_t start = query_start_loc[req];
      const int32_t end = std::min(start + num_sampled[req], query_start_loc[req + 1]);
      // In rising order, an entry is read before the move that replaces it.
      for (int32_t row = start + 1; row < end; ++row) {
        const int64_t source = slots[source_rows[row]], target = slots[row];
        if (source == target || source < 0 || target < 0) continue;
        const char* from = layer->entry(source);
        char* to = layer->entry(target);
        for (int64_t head = 0; head < layer->num_heads; ++head) {
          const int64_t offset = head * layer->head_stride;
          std::memcpy(to + offset, from + offset, layer->content);
        }
      }
    }
  }
}

// torch.ops.vllm_ddtree.tree_attention, through torch's stable ABI.
// Anyone can call the op directly, so it checks whatever could make a kernel stray.
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <optional>

#include "params.h"
#include "placement.h"

namespace ddtree {
namespace {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using MaybeTensor = std::optional<Tensor>;

constexpr int64_t kMaxLength = 1 << 30;  // so that sums of two lengths fit an int

struct Size {
  Size(int64_t exact) : value(exact), or_more(false) {}
  Size(int64_t value, bool or_more) : value(value), or_more(or_more) {}
  int64_t value;
  bool or_more;
};

Size at_least(int64_t value) { return {value, true}; }

// Returns the data of a tensor that is as expected, and on the query's device.
template <class T>
T* checked(const char* name, const Tensor& tensor, const Tensor& query, ScalarType dtype,
           std::initializer_list<Size> sizes) {
  STD_TORCH_CHECK(tensor.scalar_type() == dtype, name, " is ", toString(tensor.scalar_type()),
                  "; expected ", toString(dtype));
  STD_TORCH_CHECK(
      tensor.is_cuda() == query.is_cuda() && tensor.get_device_index() == query.get_device_index(),
      name, " is not on the query's device");
  STD_TORCH_CHECK(tensor.dim() == static_cast<int64_t>(sizes.size()), name, " has ", tensor.dim(),
                  " dimensions; expected ", sizes.size());
  int dim = 0;
  for (const Size& size : sizes) {
    const int64_t found = tensor.size(dim);
    STD_TORCH_CHECK(size.or_more ? found >= size.value : found == size.value, name, " has size ",
                    found, " in dimension ", dim, "; expected ", size.value,
                    size.or_more ? " or more" : "");
    ++dim;
  }
  STD_TORCH_CHECK(dim == 0 || tensor.size(dim - 1) <= 1 || tensor.stride(dim - 1) == 1, name,
                  " is not dense in its last dimension");
  return static_cast<T*>(tensor.data_ptr());
}

int64_t byte_stride(const char* name, const Tensor& tensor, int dim) {
  const int64_t stride = tensor.size(dim) > 1 ? tensor.stride(dim) * tensor.element_size() : 0;
  STD_TORCH_CHECK(stride % 16 == 0 && reinterpret_cast<uintptr_t>(tensor.data_ptr()) % 16 == 0,
                  name, " is not aligned: its address and strides must be multiples of 16 bytes");
  return stride;
}

Rows rows_of(const char* name, const Tensor& tensor, const Tensor& query, int size) {
  return {checked<char>(name, tensor, query, query.scalar_type(),
                        {query.size(0), query.size(1), size}),
          byte_stride(name, tensor, 0), byte_stride(name, tensor, 1)};
}

Cache cache_of(const char* name, const Tensor& tensor, const Tensor& query, const Tensor& keys,
               int size) {
  const auto stride = [&](int dim) {
    const int64_t chunks = byte_stride(name, tensor, dim) / 16;
    STD_TORCH_CHECK(chunks <= UINT32_MAX, name, " has a stride of 64 GiB or more");
    return static_cast<uint32_t>(chunks);
  };
  return {checked<char>(name, tensor, query, keys.scalar_type(),
                        {keys.size(0), keys.size(1), keys.size(2), size}),
          stride(0), stride(1), stride(2)};
}

const float* scale_of(const char* name, const MaybeTensor& scale, const Tensor& query) {
  if (!scale) return nullptr;
  if (scale->dim() == 0) return checked<float>(name, *scale, query, ScalarType::Float, {});
  STD_TORCH_CHECK(scale->numel() == 1, name, " has ", scale->numel(), " elements; expected 1");
  return checked<float>(name, torch::stable::flatten(*scale), query, ScalarType::Float, {1});
}

CacheFormat format_of(const Tensor& key_cache, const Tensor& query) {
  const ScalarType dtype = key_cache.scalar_type();
  if (dtype == ScalarType::Float8_e4m3fn) return CacheFormat::kE4M3;
  if (dtype == ScalarType::Float8_e5m2) return CacheFormat::kE5M2;
  STD_TORCH_CHECK(dtype == query.scalar_type(), "key_cache is ", toString(dtype),
                  "; expected the query's dtype, or fp8");
  return CacheFormat::kSameAsQuery;
}

void read_heads(Problem& p, const Tensor& query, const Tensor& key_cache, const Tensor& value_cache,
                const Tensor& out) {
  const ScalarType dtype = query.scalar_type();
  STD_TORCH_CHECK(dtype == ScalarType::Half || dtype == ScalarType::BFloat16, "query is ",
                  toString(dtype), "; expected float16 or bfloat16");
  STD_TORCH_CHECK(query.dim() == 3, "query has ", query.dim(), " dimensions; expected 3");
  STD_TORCH_CHECK(key_cache.dim() == 4 && key_cache.size(1) > 0 && key_cache.size(2) > 0,
                  "key_cache is not [num_blocks, block_size, num_kv_heads, head_size]");
  p.dtype = dtype == ScalarType::Half ? Dtype::kFloat16 : Dtype::kBFloat16;
  p.format = format_of(key_cache, query);
  p.num_heads = query.size(1), p.head_size = query.size(2);
  p.block_size = key_cache.size(1), p.num_kv_heads = key_cache.size(2);
  const bool mla = p.head_size == 576;
  p.value_size = mla ? 512 : p.head_size;
  STD_TORCH_CHECK(mla || p.head_size == 64 || p.head_size == 128, "query has head size ",
                  p.head_size, "; the CUDA op takes 64, 128 or 576");
  STD_TORCH_CHECK(p.num_heads > 0 && p.num_heads % p.num_kv_heads == 0, "query has ", p.num_heads,
                  " heads; expected a multiple of key_cache's ", p.num_kv_heads);
  p.query = rows_of("query", query, query, p.head_size);
  p.keys = cache_of("key_cache", key_cache, query, key_cache, p.head_size);
  p.values = cache_of("value_cache", value_cache, query, key_cache, p.value_size);
  p.out = rows_of("out", out, query, p.value_size);
  const bool shared = p.values.data == p.keys.data &&
                      p.values.block_stride == p.keys.block_stride &&
                      p.values.token_stride == p.keys.token_stride &&
                      p.values.head_stride == p.keys.head_stride;
  STD_TORCH_CHECK(shared || !mla, "value_cache must be the view key_cache[..., :512]");
}

void tree_attention(const Tensor& query, const Tensor& key_cache, const Tensor& value_cache,
                    const Tensor& out, const MaybeTensor& lse, const Tensor& block_table,
                    const Tensor& query_start_loc, const Tensor& seq_lens,
                    const MaybeTensor& ancestors, const MaybeTensor& sinks,
                    const MaybeTensor& k_scale, const MaybeTensor& v_scale, int64_t max_query_len,
                    int64_t sliding_window, double scale, double soft_cap, bool causal,
                    bool suffix_only) {
  Problem p{};
  read_heads(p, query, key_cache, value_cache, out);
  const int64_t num_tokens = query.size(0);
  STD_TORCH_CHECK(max_query_len > 0 || num_tokens == 0, "max_query_len must be at least 1");
  STD_TORCH_CHECK(sliding_window >= 0, "sliding_window must be at least 1, or 0 for none");
  p.max_query_len = std::min(max_query_len, num_tokens);
  p.window = std::min(sliding_window, kMaxLength);
  p.scale = scale, p.soft_cap = soft_cap, p.causal = causal, p.suffix_only = suffix_only;

  constexpr ScalarType kInt = ScalarType::Int, kFloat = ScalarType::Float;
  p.seq_lens = checked<int32_t>("seq_lens", seq_lens, query, kInt, {at_least(0)});
  p.num_reqs = seq_lens.size(0);
  p.query_start_loc =
      checked<int32_t>("query_start_loc", query_start_loc, query, kInt, {at_least(p.num_reqs + 1)});
  p.block_table = checked<int32_t>("block_table", block_table, query, kInt,
                                   {at_least(p.num_reqs), at_least(0)});
  p.block_table_stride = block_table.stride(0), p.max_num_blocks = block_table.size(1);
  if (ancestors) {
    p.num_words = (p.max_query_len + 31) / 32;
    p.ancestors = checked<uint32_t>("ancestors", *ancestors, query, kInt,
                                    {at_least(num_tokens), at_least(p.num_words)});
    p.ancestors_stride = ancestors->stride(0);
  }
  if (lse) {
    p.lse = checked<float>("lse", *lse, query, kFloat, {p.num_heads, at_least(num_tokens)});
    p.lse_stride = lse->stride(0);
  }
  if (sinks) {
    p.float_sinks = sinks->scalar_type() == kFloat;
    p.sinks = checked<void>("sinks", *sinks, query, p.float_sinks ? kFloat : query.scalar_type(),
                            {p.num_heads});
  }
  p.k_scale = scale_of("k_scale", k_scale, query);
  p.v_scale = scale_of("v_scale", v_scale, query);

  const Placement placement(query);
  if (num_tokens == 0 || p.num_reqs == 0) return;
  const Plan plan = make_plan(p, placement.device);
  // torch's allocator orders reuse by stream, and under capture draws on the graph's own pool.
  const Tensor workspace =
      torch::stable::new_empty(query, {plan.workspace_bytes}, ScalarType::Byte);
  launch(p, plan, workspace.data_ptr(), placement.stream);
}

}  // namespace

STABLE_TORCH_LIBRARY(vllm_ddtree, library) {
  library.def(
      "tree_attention(Tensor query, Tensor key_cache, Tensor value_cache, Tensor(a!) out, "
      "Tensor(b!)? lse, Tensor block_table, Tensor query_start_loc, Tensor seq_lens, "
      "Tensor? ancestors, Tensor? sinks, Tensor? k_scale, Tensor? v_scale, int max_query_len, "
      "int sliding_window, float scale, float soft_cap, bool causal, bool suffix_only) -> ()");
}

// For every device, so that a tensor in the wrong place gets an error that names it.
STABLE_TORCH_LIBRARY_IMPL(vllm_ddtree, CompositeExplicitAutograd, library) {
  library.impl("tree_attention", TORCH_BOX(&tree_attention));
}

}  // namespace ddtree

// What CUDA promises about order, as vector clocks, and the memory whose uses are held against it.
#pragma once
#include <ATen/core/Tensor.h>
#include <c10/core/Stream.h>

#include <functional>
#include <map>
#include <mutex>
#include <set>

namespace gpu {

using Clock = std::vector<uint64_t>;  // by stream: how many of its launches are known to have ended

inline uint64_t at(const Clock& clock, size_t stream) { return stream < clock.size() ? clock[stream] : 0; }

inline void merge(Clock& into, const Clock& other) {
  if (into.size() < other.size()) into.resize(other.size());
  for (size_t i = 0; i < other.size(); ++i) into[i] = std::max(into[i], other[i]);
}

struct Use {
  char *begin, *end;
  size_t stream;
  uint64_t launch;
  bool writes;
  std::string by;
};

constexpr int PINNED = -1;

struct Block {
  size_t bytes;
  int device;  // or PINNED
  size_t stream;
  std::vector<Use> uses;
  std::set<size_t> recorded;  // streams named to record_stream
};

struct Order {
  std::recursive_mutex lock;
  std::map<std::pair<int, int64_t>, size_t> numbers;
  std::vector<Clock> clocks;
  Clock host;
  std::map<char*, Block> blocks;
  std::vector<std::string> races;  // not yet reported

  size_t number(c10::Stream stream) {
    auto [found, is_new] = numbers.try_emplace({stream.device_index(), stream.id()}, clocks.size());
    if (is_new) clocks.emplace_back(clocks.size() + 1);
    return found->second;
  }

  std::string name(size_t stream) {
    for (auto& [key, value] : numbers)
      if (value == stream) return key.second ? "stream " + std::to_string(key.second) : "the default stream";
    return "?";
  }

  // A launch follows all that the host has waited for.
  void launch(size_t stream) {
    merge(clocks[stream], host);
    ++clocks[stream][stream];
  }

  Block* block_of(const void* pointer) {
    auto next = blocks.upper_bound((char*)pointer);
    if (next == blocks.begin()) return nullptr;
    auto& [begin, block] = *--next;
    return pointer < begin + block.bytes ? &block : nullptr;
  }

  // A use by the latest launch on `stream`, or by the host. A strided tensor counts from its first byte to its last.
  void use(const at::Tensor& tensor, std::optional<size_t> stream, bool writes, const std::string& by) {
    if (!tensor.defined() || !tensor.has_storage() || !tensor.numel()) return;
    auto* base = (char*)tensor.storage().unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().get();
    char* begin = base + tensor.storage_offset() * tensor.itemsize();
    int64_t last = 0;
    for (int64_t d = 0; d < tensor.dim(); ++d) last += (tensor.size(d) - 1) * tensor.stride(d);
    char* end = begin + (last + 1) * tensor.itemsize();
    Block* block = base ? block_of(base) : nullptr;
    if (!block) return;
    // Older uses are dropped once they have ended, have been reported, or are covered by this one.
    const Clock& known = stream ? clocks[*stream] : host;
    std::erase_if(block->uses, [&](const Use& old) {
      if (at(host, old.stream) >= old.launch) return true;
      if (old.end <= begin || end <= old.begin) return false;
      if (at(known, old.stream) < old.launch && (writes || old.writes)) {
        races.push_back(by + (writes ? " writes" : " reads") + " on " + (stream ? name(*stream) : "the host") +
                        " what " + old.by + " may still be " + (old.writes ? "writing" : "reading") + " on " +
                        name(old.stream));
        return true;
      }
      return stream == old.stream && begin <= old.begin && old.end <= end && (writes || !old.writes);
    });
    if (stream) block->uses.push_back({begin, end, *stream, known[*stream], writes, by});
  }

  // The caching allocator hands a freed block to the next allocation on its own stream at once.
  void release(const Block& block) {
    if (block.device == PINNED) return;  // torch's host allocator waits for the copies by itself
    for (auto& old : block.uses) {
      bool has_ended = std::max(at(host, old.stream), at(clocks[block.stream], old.stream)) >= old.launch;
      if (has_ended || block.recorded.count(old.stream)) continue;
      races.push_back("memory of " + name(block.stream) + " is freed while " + old.by + " may still be " +
                      (old.writes ? "writing" : "reading") + " it on " + name(old.stream));
      return;
    }
  }
};

}  // namespace gpu

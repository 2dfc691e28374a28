// The expert pass for the formats with a row for each neuron.
#pragma once

#include <mutex>

#include "pairs.h"
#include "rows/block.h"
#include "rows/math.h"
#include "team.h"

namespace hm {

// A thread takes whole blocks, so that no barrier parts selection from the rows that it chose. The
// blocks' outputs are added in double precision, where a token's few floats sum exactly unless they
// lie 2^29 apart. So the result does not depend on which thread took which, or on the batch.
class RowPass {
 public:
  RowPass(const Kernels& kernels, Team& team, const PassShape& shape,
          std::atomic<uint32_t>& progress);

  // Returns the bytes that prices spared.
  int64_t run(const Layer& layer, const Round& round, int tokens, const SortedPairs& pairs);
  // As DevicePass::write_partials.
  void write_partials(const Layer& layer, const Round& round, int tokens);

 private:
  // Zeroed, and its pages take no room until they are touched.
  template <class Value>
  class Buffer {
   public:
    explicit Buffer(size_t count)
        : memory_(std::calloc(count * sizeof(Value) + kLine, 1), std::free) {
      if (!memory_) throw std::bad_alloc();
    }
    Value* operator+(size_t index) const {
      return reinterpret_cast<Value*>((uintptr_t(memory_.get()) + kLine - 1) & -kLine) + index;
    }

   private:
    std::unique_ptr<void, void (*)(void*)> memory_;
  };

  struct Batch : BlockJob {
    int first, count;  // in the sorted pairs
  };

  struct Worker {
    Worker(const Kernels& kernels, const PassShape& shape);

    BlockRunner runner;
    Buffer<double> sums;        // [slot][stride], and zero between uses
    Buffer<float> floats;       // two rows
    int tokens[kMaxRowTokens];  // whose sums each slot holds, or -1
  };

  void make_batches();
  void round_input(int token, Worker& worker);
  void work(int number, int workers);
  void hand_in(Worker& worker, int number);
  void write_output(int token, Worker& worker);
  template <class Body>
  void for_each_token(const Body& body);

  Team& team_;
  const Kernels& kernels_;
  const PassShape shape_;
  std::atomic<uint32_t>& progress_;
  const RowRotation rotation_;
  std::vector<std::unique_ptr<Worker>> workers_;
  const Buffer<Batch> batches_;
  const Buffer<InputGroups> groups_;
  const Buffer<RowInput> inputs_;
  const Buffer<double> totals_;  // [token][stride]
  struct alignas(64) Lock : std::mutex {};
  const std::unique_ptr<Lock[]> locks_;

  const Layer* layer_;
  Round round_;
  const SortedPairs* pairs_;
  int tokens_, batch_count_;
  alignas(64) std::atomic<int> unclaimed_;
  std::atomic<int64_t> unread_bytes_;
};

}  // namespace hm

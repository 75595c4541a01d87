// When the simulated device would do its work, and in which order. The work itself is done at once.
//
// Each stream has a time at which it falls idle, and a vector clock of the work that it is ordered after.
// Two streams that touch the same bytes with no order between them are a race, however the times fall.
#pragma once
#include <algorithm>
#include <array>
#include <chrono>
#include <cstdint>
#include <map>
#include <mutex>
#include <string>
#include <vector>

constexpr int STREAMS = 33;

inline double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// A place in a stream. An event is a copy of one.
struct Mark {
  double time = 0;
  std::array<long, STREAMS> after{};

  void follow(const Mark& other) {
    time = std::max(time, other.time);
    for (int stream = 0; stream < STREAMS; stream++) after[stream] = std::max(after[stream], other.after[stream]);
  }
};

struct Access {
  int stream;
  long tick;
  uintptr_t begin, end;
  bool writes;
};

struct Block {
  size_t bytes;
  int stream;
  // Bit for each stream that `record_stream` was told of.
  uint64_t recorded = 0;
  std::vector<Access> accesses;
};

struct Timeline {
  std::recursive_mutex lock;
  std::array<Mark, STREAMS> streams;
  // What the host has waited for, and so what all later work comes after.
  Mark host;
  std::map<uintptr_t, Block> blocks;
  std::string races;

  Mark& queue_on(int stream) {
    Mark& mark = streams[stream];
    mark.follow(host);
    mark.time = std::max(mark.time, now());
    return mark;
  }

  Block* block_at(uintptr_t address) {
    auto found = blocks.upper_bound(address);
    if (found == blocks.begin()) return nullptr;
    --found;
    return address < found->first + found->second.bytes ? &found->second : nullptr;
  }

  void touch(int stream, uintptr_t begin, size_t bytes, bool writes) {
    Block* block = block_at(begin);
    if (!block || !bytes) return;
    Mark& mark = queue_on(stream);
    Access access{stream, ++mark.after[stream], begin, begin + bytes, writes};
    for (const Access& earlier : block->accesses) {
      bool overlaps = earlier.begin < access.end && access.begin < earlier.end;
      if (overlaps && (writes || earlier.writes) && earlier.tick > mark.after[earlier.stream])
        note_race(writes ? "write" : "read", stream, earlier);
    }
    std::erase_if(block->accesses, [&](const Access& earlier) {
      bool is_covered = access.begin <= earlier.begin && earlier.end <= access.end;
      return is_covered && (writes || (earlier.stream == stream && !earlier.writes));
    });
    block->accesses.push_back(access);
  }

  // A caching allocator gives the memory to the next tensor of its own stream at once.
  void release(uintptr_t address) {
    auto node = blocks.extract(address);
    const Block& block = node.mapped();
    Mark& mark = queue_on(block.stream);
    for (const Access& earlier : block.accesses)
      if (!(block.recorded >> earlier.stream & 1) && earlier.tick > mark.after[earlier.stream])
        note_race("free", block.stream, earlier);
  }

  void note_race(const std::string& what, int stream, const Access& earlier) {
    if (races.size() < 10000)
      races += what + " on stream " + std::to_string(stream) + " not ordered after a " +
               (earlier.writes ? "write" : "read") + " of " + std::to_string(earlier.end - earlier.begin) +
               " bytes on stream " + std::to_string(earlier.stream) + "\n";
  }
};

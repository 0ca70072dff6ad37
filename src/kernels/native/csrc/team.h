// A team is the pool of threads that share a step's work. They sleep when there is none.
//
// Each thread starts on its own range and then steals from the ends of the others'. The caller waits for the work to be
// done, never for threads to arrive, so an idle thread that the OS has descheduled delays nobody.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

#include "simd.h"

class Team {
public:
    explicit Team(int threads) : ranges(threads) {
        try {
            for (int thread = 1; thread < threads; thread++) workers.emplace_back([this, thread] { serve(thread); });
        } catch (const std::system_error&) {
            // The system's limit on threads was reached. The threads that did start steal the others' ranges.
        }
    }

    ~Team() {
        closing = true;
        announce();
        for (auto& worker : workers) worker.join();
    }

    int size() const { return int(ranges.size()); }

    // Calls body(begin, end, thread) until [0, count) is covered. No call crosses a multiple of `grain`.
    template <class Body>
    void run(int64_t count, int64_t grain, Body body) {
        if (count <= 1) return count ? body(0, 1, 0) : void();
        task = [](void* closure, int64_t begin, int64_t end, int thread) {
            (*static_cast<Body*>(closure))(begin, end, thread);
        };
        closure = &body;
        unfinished.store(count, std::memory_order_relaxed);
        for (int thread = 0; thread < size(); thread++) {
            ranges[thread].bounds.store(pack(share(count, thread), share(count, thread + 1), grain),
                                        std::memory_order_release);
        }
        announce();
        work(0);
        for (int spins = 0; unfinished.load(std::memory_order_acquire); spins++) relax(spins);
    }

    // Calls body(row) for each row. It uses only this thread if the rows are too few to be worth sharing.
    template <class Body>
    void for_rows(int64_t rows, int64_t width, Body body) {
        int64_t together = ceil_div(8192, width);
        run(ceil_div(rows, together), 1, [&](int64_t begin, int64_t end, int) {
            for (int64_t row = begin * together; row < std::min(rows, end * together); row++) body(row);
        });
    }

private:
    // The bounds are one atomic word, so that a thread arriving late from an earlier run still makes a valid claim.
    struct alignas(128) Range {
        std::atomic<uint64_t> bounds{0};
    };
    static constexpr uint64_t FIELD = (1 << 26) - 1;
    static constexpr auto PATIENCE = std::chrono::milliseconds(1);  // spin for longer than the gap between two steps

    static uint64_t pack(uint64_t begin, uint64_t end, uint64_t grain) { return begin | end << 26 | grain << 52; }
    static void relax(int spins) { spins < 2000 ? spin_pause() : std::this_thread::yield(); }

    // Returns where a thread's own range of the `count` units begins.
    int64_t share(int64_t count, int thread) const { return count * thread / size(); }

    void announce() {
        jobs++;
        if (parked) {
            std::lock_guard<std::mutex> lock(mutex);
            wake.notify_all();
        }
    }

    void work(int thread) {
        int64_t done = 0;
        for (int offset = 0; offset < size(); offset++) {
            auto& bounds = ranges[(thread + offset) % size()].bounds;
            for (uint64_t seen = bounds.load(std::memory_order_acquire);;) {
                int64_t begin = seen & FIELD, end = seen >> 26 & FIELD, grain = seen >> 52;
                if (begin >= end) break;
                int64_t from = offset ? end - 1 : begin;
                int64_t to = offset ? end : std::min(end, quick_ceil_div(begin + 1, grain) * grain);
                uint64_t left = offset ? pack(begin, from, grain) : pack(to, end, grain);
                if (!bounds.compare_exchange_weak(seen, left, std::memory_order_acquire)) continue;
                task(closure, from, to, thread);
                done += to - from;
                seen = bounds.load(std::memory_order_acquire);
            }
        }
        if (done) unfinished.fetch_sub(done, std::memory_order_release);
    }

    void serve(int thread) {
        FlushSubnormals flush;
        for (uint64_t seen = 0; !closing; work(thread)) {
            auto deadline = std::chrono::steady_clock::now() + PATIENCE;
            for (int spins = 0; jobs == seen; spins++) {
                relax(spins);
                if (spins % 64 == 63 && std::chrono::steady_clock::now() > deadline) {
                    std::unique_lock<std::mutex> lock(mutex);
                    parked++;
                    wake.wait(lock, [&] { return jobs != seen; });
                    parked--;
                }
            }
            seen = jobs;
        }
    }

    std::vector<Range> ranges;
    std::vector<std::thread> workers;
    alignas(128) std::atomic<uint64_t> jobs{0};
    void (*task)(void*, int64_t, int64_t, int) = nullptr;
    void* closure = nullptr;
    std::atomic<int> parked{0};
    std::atomic<bool> closing{false};
    alignas(128) std::atomic<int64_t> unfinished{0};
    std::mutex mutex;
    std::condition_variable wake;
};

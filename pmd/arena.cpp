#include "pmd/arena.hpp"

#include <tbb/global_control.h>
#include <tbb/task_arena.h>

namespace pvroce::pmd {
namespace {

// More than the CPUs of a small machine, because a worker mostly waits, and one client must not hold up the next.
constexpr int worker_count = 4;

class Arena final : public Workers {
public:
    explicit Arena(EventLoop& loop) : loop_{loop} {}

    void run(Task work, Task then) override {
        arena_.enqueue([&loop = loop_, work = std::move(work), then = std::move(then)] {
            work();
            loop.post(then);
        });
    }

private:
    EventLoop& loop_;
    tbb::global_control threads_{tbb::global_control::max_allowed_parallelism, worker_count + 1};
    tbb::task_arena arena_{worker_count, 0};
};

}  // namespace

std::unique_ptr<Workers> make_arena(EventLoop& loop) { return std::make_unique<Arena>(loop); }

}  // namespace pvroce::pmd

#include "pmd/poll_thread.hpp"

#include <rte_lcore.h>
#include <sys/prctl.h>

#include <boost/context/protected_fixedsize_stack.hpp>
#include <fstream>

#include "emu/base/log.hpp"
#include "emu/rm/this_core.hpp"

namespace pvroce::pmd {
namespace {

constexpr std::size_t loop_stack_bytes = 2 << 20;
// A copy counts as blocked if two looks in a row find it.
constexpr std::chrono::milliseconds look_interval{10};
constexpr u32 quiet_looks_before_sleep = 10;

// A thread that only waits for a CPU keeps the loop. Setting its client aside would cost that client datagrams.
bool is_asleep(pid_t thread) {
    std::string line;
    std::getline(std::ifstream{fmt::format("/proc/self/task/{}/stat", thread)}, line);
    // The state follows the thread's name, which is in brackets.
    return line.find(") S ") != std::string::npos || line.find(") D ") != std::string::npos;
}

class CopyOnThread final : public roce::BlockedCopy {
public:
    explicit CopyOnThread(std::shared_ptr<const std::atomic<bool>> is_over) : is_over_{std::move(is_over)} {}
    [[nodiscard]] bool is_over() const override { return *is_over_; }

private:
    std::shared_ptr<const std::atomic<bool>> is_over_;
};

}  // namespace

void PollThread::start(u32 core, const Pinning& pinning, std::function<void()> loop, std::function<void()> wake) {
    namespace context = boost::context;
    core_ = core;
    wake_ = std::move(wake);
    loop_ = context::fiber{std::allocator_arg, context::protected_fixedsize_stack{loop_stack_bytes},
                           [this, body = std::move(loop)](context::fiber&& thread_stack) {
                               thread_stack_ = std::move(thread_stack);
                               body();
                               return std::move(thread_stack_);
                           }};
    const std::lock_guard starting{mutex_};
    threads_.emplace_back([this, pinning] {
        // The core's other threads inherit these two.
        if (pinning) sched_setaffinity(0, sizeof *pinning, &*pinning);
        // Recovery timers are tens of microseconds, which the default slack would double.
        prctl(PR_SET_TIMERSLACK, 1000);
        // Gives the core its own cache in the mbuf pool.
        rte_thread_register();
        lcore_ = rte_lcore_id();
        {
            const std::lock_guard lock{mutex_};
            add_spare_thread();
        }
        serve(true);
        rte_thread_unregister();
    });
}

void PollThread::join() {
    std::unique_lock lock{mutex_};
    changed_.wait(lock, [this] { return has_returned_ || threads_.empty(); });
    std::vector<std::thread> threads = std::exchange(threads_, {});
    lock.unlock();
    for (std::thread& thread : threads) thread.join();
}

std::unique_ptr<roce::BlockedCopy> PollThread::run(mem::Copier& copier) {
    copier_ = &copier;
    thread_stack_ = std::move(thread_stack_).resume();
    if (!blocked_holder_) [[likely]]
        return nullptr;
    const std::shared_ptr<Holder> holder = std::exchange(blocked_holder_, nullptr);
    return std::make_unique<CopyOnThread>(std::shared_ptr<const std::atomic<bool>>{holder, &holder->has_finished_copy});
}

void PollThread::serve(bool has_loop) {
    const rm::OnCore on_core{core_};
    // Only the loop touches buffers, so the core's threads can share one lcore id, and with it one cache of them.
    RTE_PER_LCORE(_lcore_id) = lcore_;
    for (; has_loop || stand_by(); has_loop = false) {
        const bool has_lost_loop = hold_loop();
        const std::lock_guard lock{mutex_};
        ++spare_threads_;
        has_returned_ |= !has_lost_loop;
        changed_.notify_all();
    }
}

bool PollThread::hold_loop() {
    name_thread("poll");
    const auto self = std::make_shared<Holder>();
    blocked_holder_ = std::exchange(holder_, self);
    copying_thread_ = gettid();
    while ((loop_ = std::move(loop_).resume())) {
        mem::Copier& copier = *copier_;
        // We count and then read the flag; the standby thread sets the flag and then reads the count.
        u64 count = ++copy_count_;
        if (standby_sleeps_) [[unlikely]] {
            const std::lock_guard lock{mutex_};
            standby_sleeps_ = false;
            changed_.notify_all();
        }
        copier.run();
        if (copy_count_.compare_exchange_strong(count, count + 1)) continue;
        self->has_finished_copy = true;
        wake_();
        return true;
    }
    return false;
}

bool PollThread::stand_by() {
    name_thread("spare");
    std::unique_lock lock{mutex_};
    changed_.wait(lock, [this] { return has_returned_ || !has_standby_; });
    has_standby_ = true;
    for (u32 quiet_looks = 0; !has_returned_;) {
        u64 count = copy_count_;
        if (changed_.wait_for(lock, look_interval, [this] { return has_returned_; })) break;
        quiet_looks = copy_count_ == count ? quiet_looks + 1 : 0;
        if (quiet_looks != 0 && count % 2 != 0) {
            if (!is_asleep(copying_thread_) || !copy_count_.compare_exchange_strong(count, count + 1)) continue;
            has_standby_ = false;
            if (--spare_threads_ == 0 && threads_.size() <= most_blocked) add_spare_thread();
            changed_.notify_all();
            return true;
        }
        if (quiet_looks < quiet_looks_before_sleep) continue;
        standby_sleeps_ = true;
        changed_.wait(lock, [&] { return has_returned_ || !standby_sleeps_ || copy_count_ != count; });
        standby_sleeps_ = false;
        quiet_looks = 0;
    }
    return false;
}

void PollThread::add_spare_thread() {
    try {
        threads_.emplace_back([this] { serve(false); });
        ++spare_threads_;
    } catch (const std::system_error& error) {
        log::warning("poll core {} has no standby thread ({}), so one program's page fault can delay the others", core_,
                     error.what());
    }
}

void PollThread::name_thread(const char* role) const {
    pthread_setname_np(pthread_self(), fmt::format("pvroce-{}{}", role, core_).c_str());
}

}  // namespace pvroce::pmd

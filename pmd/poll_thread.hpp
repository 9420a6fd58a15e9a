// The thread that runs a poll core's loop, and the standby thread that takes the loop over when a copy blocks.
//
// A copy to or from a client's memory can wait in the kernel for as long as the client likes, and Linux has no way to
// ask for one that does not. So the loop runs on a stack of its own, as a fiber, and each copy runs on the thread's
// stack. If a copy stays asleep, the standby thread resumes the fiber, and the old thread is left to finish the copy.
#pragma once

#include <boost/context/fiber.hpp>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "emu/roce/environment.hpp"
#include "pmd/eal.hpp"

namespace pvroce::pmd {

class PollThread {
public:
    // With this many copies blocked there is no standby thread, so the next one that blocks stalls the core.
    static constexpr u32 most_blocked = 8;

    // `wake` is called, on another thread, when a blocked copy is over.
    void start(u32 core, const Pinning& pinning, std::function<void()> loop, std::function<void()> wake);
    // Waits for the loop to return, and for every blocked copy.
    void join();

    // For the loop. It does what roce::Platform::run() says, and may return on another thread.
    std::unique_ptr<roce::BlockedCopy> run(mem::Copier& copier);

private:
    // What the standby thread needs to know of the one that has the loop.
    struct Holder {
        std::atomic<bool> has_finished_copy{false};
    };

    void serve(bool has_loop);
    // Returns true when it has lost the loop and finished its copy, and false when the loop has returned.
    bool hold_loop();
    // Returns true when it has taken the loop over, and false when the loop has returned.
    bool stand_by();
    // The caller holds the mutex.
    void add_spare_thread();
    void name_thread(const char* role) const;

    u32 core_ = 0;
    unsigned lcore_ = 0;
    std::function<void()> wake_;

    // These five belong to whichever thread has the loop. The fibers are the loop and that thread's own stack.
    boost::context::fiber loop_;
    boost::context::fiber thread_stack_;
    mem::Copier* copier_ = nullptr;
    std::shared_ptr<Holder> holder_;
    std::shared_ptr<Holder> blocked_holder_;

    // It counts the starts and the ends of copies, so it is odd during one. Whoever makes it even again has the loop.
    std::atomic<u64> copy_count_{0};
    std::atomic<pid_t> copying_thread_{0};
    // The standby thread sleeps while there are no copies, so that an idle daemon wakes for nothing.
    std::atomic<bool> standby_sleeps_{false};

    std::mutex mutex_;
    std::condition_variable changed_;
    bool has_standby_ = false;
    bool has_returned_ = false;
    // Those that neither have the loop nor are blocked. One of them is the standby thread.
    u32 spare_threads_ = 0;
    // None ends before the loop does, because the loop's frames may hold the addresses of its thread-local variables.
    std::vector<std::thread> threads_;
};

}  // namespace pvroce::pmd

#include "client/verbs/context.hpp"

#include <sys/prctl.h>
#include <sys/random.h>
#include <sys/syscall.h>

#include <cstdarg>

namespace pvroce::client {
namespace {

// A page that no other process, and no later image of this one, has at its address. See mem::ProcessMemory.
abi::host::OpenContext make_guard() {
    static constinit std::mutex mutex;
    static abi::host::OpenContext guard{};
    static pid_t owner = 0;
    const std::lock_guard lock{mutex};
    if (std::exchange(owner, getpid()) == getpid()) return guard;
    std::array<u64, 2> random{};
    (void)getrandom(random.data(), sizeof random, 0);
    // Far from the heap, the libraries and the stack. If it is taken, the kernel picks another.
    const u64 hint = (u64{0x20} << 40) + (random[0] % (u64{1} << 32)) * page_size;
    void* const page =
        mmap(std::bit_cast<void*>(hint), page_size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (page == MAP_FAILED) return guard = {};
    madvise(page, page_size, MADV_DONTFORK);
    store(static_cast<u8*>(page), random[1]);
    return guard = {reinterpret_cast<u64>(page), random[1]};
}

}  // namespace

int Context::open(ibv_device* device) {
    const Fd memory{::open("/proc/self/mem", O_RDWR | O_CLOEXEC)};
    Extras extras{.fd = memory.get()};
    // Under Yama, only a process that we name may use the fast way into our memory.
    if (const pid_t daemon = link.daemon_pid(); daemon > 0) prctl(PR_SET_PTRACER, daemon);
    abi::host::OpenContext request = make_guard();
    request.runs = abi::Runs::from_environment();
    if (const auto opened = link.call(request, &extras); !opened) return opened.error();
    std::vector<Fd>& fds = extras.reply_fds;
    constexpr std::size_t fixed = abi::host::OpenContext::fixed_fds;
    if (fds.size() <= fixed) return EMFILE;
    auto rings = Mapping::shared(fds[0].get(), 0, abi::host::arena_size);
    auto status = Mapping::shared(fds[1].get(), 0, page_size, PROT_READ);
    if (!rings || !status) return ENOMEM;
    arena = std::move(*rings);
    madvise(arena.data(), arena.size(), MADV_DONTDUMP);
    status_page = std::move(*status);
    async_events = std::move(fds[2]);
    wakeups.assign(std::make_move_iterator(fds.begin() + fixed), std::make_move_iterator(fds.end()));
    capabilities = load<abi::Capabilities>(extras.reply_tail.data());
    link.on_fork = [this] {
        arena.detach();
        // Another thread may have held it.
        new (&mutex) std::mutex;
    };

    sz = sizeof(verbs_context);
    context.device = device;
    status_file = std::move(fds[1]);
    context.cmd_fd = status_file.get();
    context.async_fd = async_events.get();
    context.num_comp_vectors = 1;
    context.abi_compat = __VERBS_ABI_IS_EXTENDED;  // NOLINT(performance-no-int-to-ptr)
    for (const auto install : {install_query_calls, install_window_calls, install_cq_calls, install_qp_calls,
                               install_srq_calls, install_post_calls}) {
        install(*this);
    }
    return 0;
}

int refuse(ibv_context* context, int code, const char* format, ...) {
    Context& own = context_of(context);
    if (own.explanations_left <= 0) return code;
    --own.explanations_left;
    std::array<char, abi::host::Explain::longest> text{};
    va_list values;
    va_start(values, format);
    (void)std::vsnprintf(text.data(), text.size(), format, values);
    va_end(values);
    Extras extras{{reinterpret_cast<const u8*>(text.data()), std::strlen(text.data())}};
    (void)own.link.call(abi::host::Explain{}, &extras);
    return code;
}

void Context::close() {
    link.hang_up();
    release_pages(*this);
    arena = {};
    status_page = {};
    status_file = {};
    async_events = {};
    wakeups.clear();
    copied_mrs.discard();
    qp_numbers.discard();
}

// A bare system call, because write() would let the thread be cancelled while it holds a queue.
void Context::wake(u32 core) const {
    const u64 one = 1;
    syscall(SYS_write, wakeups[core].get(), &one, sizeof one);
}

std::optional<Block> Context::allocate(u32 pages) {
    std::vector<u64>& free = free_blocks_.at(std::bit_width(pages - 1));
    if (!free.empty()) {
        const Block block{free.back(), pages};
        free.pop_back();
        return block;
    }
    const u64 size = std::bit_ceil(pages) * page_size;
    if (size > arena.size() - unused_offset_) return std::nullopt;
    return Block{std::exchange(unused_offset_, unused_offset_ + size), pages};
}

void Context::release(Block block) {
    if (block.pages == 0 || is_closed()) return;
    madvise(at(block), block.pages * page_size, MADV_REMOVE);
    free_blocks_.at(std::bit_width(block.pages - 1)).push_back(block.offset);
}

}  // namespace pvroce::client

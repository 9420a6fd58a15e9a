// Hands each error on a QP, explained, to whoever speaks for its client. For the control thread only.
#pragma once

#include <functional>
#include <map>
#include <vector>

#include "emu/base/fail.hpp"
#include "emu/base/log.hpp"
#include "emu/diag/incident.hpp"

namespace pvroce::diag {

class IncidentRouter {
public:
    using Listener = std::function<void(const std::string&)>;

    class Subscription {
    public:
        Subscription(IncidentRouter& router, Listener listener) : router_{router}, id_{++router.last_id_} {
            router_.clients_[id_] = std::move(listener);
        }
        Subscription(const Subscription&) = delete;
        Subscription& operator=(const Subscription&) = delete;
        ~Subscription() { router_.clients_.erase(id_); }

        // The client's id in incidents.
        [[nodiscard]] u64 id() const { return id_; }

    private:
        IncidentRouter& router_;
        u64 id_;
    };

    // Routes all that the poll cores have reported so far.
    void catch_up() {
        for (const Incident& incident : take()) {
            const Gid& peer = incident.remote_peer;
            const std::string line =
                fmt::format("QP {}{}: {}", raw(incident.qpn), peer.is_empty() ? "" : ", connected to " + peer.text(),
                            explain(incident.error));
            if (is_routine(incident.error.cause)) {
                log::debug("{}", line);
            } else if (const auto found = clients_.find(incident.client); found != clients_.end()) {
                found->second(line);
            }
        }
    }

    void tell_run(u32 run, const std::string& line) const {
        if (const auto found = runs.find(run); found != runs.end()) found->second(line);
    }

    std::function<std::vector<Incident>()> take = [] { return std::vector<Incident>{}; };
    // Each `pvroce run` that prints its processes' explanations.
    std::map<u32, Listener> runs;

private:
    std::map<u64, Listener> clients_;
    u64 last_id_ = 0;
};

}  // namespace pvroce::diag

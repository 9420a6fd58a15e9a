// What `pvroce` can ask of the daemon.
#pragma once

#include "daemon/admin/server.hpp"
#include "daemon/instrument_manager.hpp"
#include "daemon/udp_service.hpp"
#include "daemon/vm_set.hpp"
#include "emu/host/server.hpp"

namespace pvroce::daemon {

class AdminCommands {
public:
    AdminCommands(Services& services, rm::Device& host, host::Server& host_server, VmSet& vms,
                  InstrumentManager& instruments, UdpService& udp)
        : services_{services},
          host_{host},
          host_server_{host_server},
          vms_{vms},
          instruments_{instruments},
          udp_{udp} {}

    Result<nlohmann::json> answer(const nlohmann::json& request, AdminServer::Caller& caller);
    [[nodiscard]] nlohmann::json statistics(bool with_clients) const;

private:
    Result<nlohmann::json> start_explaining(AdminServer::Caller& caller) const;
    [[nodiscard]] Result<diag::FaultSpec> parse_fault(const std::string& text, bool for_run) const;
    Result<> set_fault(const std::string& text);
    Result<nlohmann::json> begin_lease(const nlohmann::json& request, AdminServer::Caller& caller);
    nlohmann::json end_lease(bool patient, bool lingers, AdminServer::Caller& caller) const;

    Services& services_;
    rm::Device& host_;
    host::Server& host_server_;
    VmSet& vms_;
    InstrumentManager& instruments_;
    UdpService& udp_;
    std::shared_ptr<InstrumentManager::ActiveFault> fault_;
    Time started_ = Clock::now();
};

}  // namespace pvroce::daemon

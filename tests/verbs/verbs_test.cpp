// Posting, polling, windows and limits.
#include "tests/verbs/fixture.hpp"

namespace verbs {

using Verbs = Loopback;
using Limits = Loopback;

TEST_F(Verbs, BothPostingApisSendTheSameBytes) {
    std::ranges::copy(pattern(size, 1), source.data);
    Sges pieces{sge(*source_mr, 9000, 3), sge(*source_mr, 1, 5000), sge(*source_mr, 7000, 1)};
    for (const size_t offset : {0, 8192}) expect(server.get(), {sge(*target_mr, offset, 8000)});
    post(client.get(), request(IBV_WR_SEND), pieces);
    ibv_qp_ex* const builder = ibv_qp_to_qp_ex(client.get());
    ibv_wr_start(builder);
    ibv_wr_send(builder);
    ibv_wr_set_sge_list(builder, pieces.size(), pieces.data());
    ASSERT_EQ(ibv_wr_complete(builder), 0);
    for (int i = 0; i < 2; ++i) EXPECT_EQ(await(server_cq.get()).byte_len, 5004U);
    EXPECT_EQ(bytes(target.data, 8000), bytes(target.data + 8192, 8000));
    EXPECT_EQ(bytes(target.data + 3, 5000), bytes(source.data + 1, 5000));
}

TEST_F(Verbs, ABatchWithTooMuchInlineDataFailsWhole) {
    ibv_qp_attr attributes{};
    ibv_qp_init_attr shape{};
    ASSERT_EQ(ibv_query_qp(client.get(), &attributes, IBV_QP_CAP, &shape), 0);
    const size_t most = shape.cap.max_inline_data;
    Data data = pattern(most, 2);
    const std::array<ibv_data_buf, 2> pieces{{{data.data(), most}, {data.data(), 1}}};
    for (int i = 0; i < 2; ++i) expect(server.get(), {sge(*target_mr, 0, 8000)});
    ibv_qp_ex* const builder = ibv_qp_to_qp_ex(client.get());
    for (const size_t count : {2, 1}) {
        ibv_wr_start(builder);
        if (count == 2) ibv_wr_send(builder);
        ibv_wr_send(builder);
        ibv_wr_set_inline_data_list(builder, count, pieces.data());
        EXPECT_EQ(ibv_wr_complete(builder), count == 2 ? EINVAL : 0);
    }
    std::ranges::fill(data, 0);
    EXPECT_EQ(await(server_cq.get()).byte_len, most);
    EXPECT_EQ(bytes(target.data, most), pattern(most, 2));
}

TEST_F(Verbs, ARefusedPostGivesAnErrnoAndTheFirstBadRequest) {
    std::vector<ibv_send_wr> chain(18, request(IBV_WR_RDMA_WRITE));
    for (size_t i = 0; i + 1 < chain.size(); ++i) chain[i].next = &chain[i + 1];
    ibv_send_wr* bad = nullptr;
    const auto fresh = make_qp(client_cq.get());
    EXPECT_EQ(ibv_post_send(fresh.get(), chain.data(), &bad), EINVAL);
    EXPECT_EQ(bad, chain.data());
    ibv_recv_wr receive{};
    ibv_recv_wr* bad_receive = nullptr;
    EXPECT_EQ(ibv_post_recv(fresh.get(), &receive, &bad_receive), EINVAL);
    EXPECT_EQ(bad_receive, &receive);

    EXPECT_EQ(ibv_post_send(client.get(), chain.data(), &bad), ENOMEM);
    EXPECT_EQ(bad, &chain[16]);
    for (int i = 0; i < 16; ++i) EXPECT_EQ(await(client_cq.get()).status, IBV_WC_SUCCESS);
    chain.back().num_sge = -1;
    EXPECT_EQ(ibv_post_send(client.get(), &chain.back(), &bad), EINVAL);
}

TEST_F(Verbs, ASmallFencedMessageCarriesWhatTheReadBeforeItFetched) {
    for (uint32_t round = 0; round < 50; ++round) {
        std::ranges::copy(pattern(64, round), target.data);
        ibv_sge piece = sge(*source_mr, 0, 64);
        std::vector chain{request(IBV_WR_RDMA_READ, address_of(target.data), target_mr->rkey),
                          request(IBV_WR_RDMA_WRITE, address_of(target.data + 100), target_mr->rkey),
                          request(IBV_WR_RDMA_WRITE, address_of(target.data + 200), target_mr->rkey)};
        chain[1].send_flags |= IBV_SEND_FENCE;
        for (const ibv_send_wr& wr : chain) post(client.get(), wr, {piece});
        for (int i = 0; i < 3; ++i) ASSERT_EQ(await(client_cq.get()).status, IBV_WC_SUCCESS);
        ASSERT_EQ(bytes(target.data + 100, 64), pattern(64, round));
        ASSERT_EQ(bytes(target.data + 200, 64), pattern(64, round));
    }
}

TEST_F(Verbs, ASmallMessageOutsideItsMrStillFails) {
    post(client.get(), request(IBV_WR_RDMA_WRITE, address_of(target.data), target_mr->rkey),
         {sge(*source_mr, size - 4, 8)});
    EXPECT_EQ(await(client_cq.get()).status, IBV_WC_LOC_PROT_ERR);
}

TEST_F(Verbs, AnExtendedCqGivesEachEntryOnce) {
    ibv_cq_init_attr_ex shape{4, nullptr, nullptr, 0, IBV_WC_STANDARD_FLAGS};
    ibv_cq_ex* const cq = ibv_create_cq_ex(context.get(), &shape);
    const auto owner = own(ibv_cq_ex_to_cq(cq), ibv_destroy_cq);
    const auto qp = make_qp(owner.get());
    connect(qp.get(), make_qp(server_cq.get()).get());
    expect(qp.get(), {}, 77);
    move_to(qp.get(), IBV_QPS_ERR);
    ibv_poll_cq_attr none{};
    ASSERT_EQ(ibv_start_poll(cq, &none), 0);
    EXPECT_EQ(cq->wr_id, 77U);
    EXPECT_EQ(ibv_wc_read_qp_num(cq), qp->qp_num);
    EXPECT_EQ(ibv_next_poll(cq), ENOENT);
    ibv_end_poll(cq);
    EXPECT_EQ(ibv_start_poll(cq, &none), ENOENT);
}

TEST_F(Verbs, ADestroyedQpsEntriesGoToNoOtherQp) {
    auto doomed = make_qp(client_cq.get());
    connect(doomed.get(), make_qp(server_cq.get()).get());
    const uint32_t handle = doomed->handle;
    EXPECT_NE(handle, doomed->qp_num);
    expect(client.get(), {}, 1);
    expect(doomed.get(), {}, 2);
    move_to(client.get(), IBV_QPS_ERR);
    move_to(doomed.get(), IBV_QPS_ERR);
    expect(client.get(), {}, 3);
    doomed.reset();
    std::vector<Owned<ibv_qp>> successors;
    while (successors.empty() || successors.back()->handle != handle) successors.push_back(make_qp(client_cq.get()));
    for (const uint64_t id : {1, 3}) {
        const ibv_wc completion = await(client_cq.get());
        EXPECT_EQ(completion.wr_id, id);
        EXPECT_EQ(completion.qp_num, client->qp_num);
    }
    ibv_wc extra{};
    EXPECT_EQ(ibv_poll_cq(client_cq.get(), 1, &extra), 0);
}

TEST_F(Verbs, AResizedCqKeepsItsEntriesAndItsArm) {
    for (uint64_t id = 0; id < 5; ++id) expect(client.get(), {}, id);
    move_to(client.get(), IBV_QPS_ERR);
    EXPECT_EQ(ibv_resize_cq(client_cq.get(), 4), EINVAL);
    ASSERT_EQ(ibv_resize_cq(client_cq.get(), 5), 0);
    for (uint64_t id = 0; id < 5; ++id) EXPECT_EQ(await(client_cq.get()).wr_id, id);

    ibv_req_notify_cq(server_cq.get(), 0);
    ASSERT_EQ(ibv_resize_cq(server_cq.get(), 5000), 0);
    EXPECT_GE(server_cq->cqe, 5000);
    expect(server.get(), {});
    move_to(server.get(), IBV_QPS_ERR);
    EXPECT_TRUE(readable(channel->fd, 20'000));
}

TEST_F(Verbs, AResizedSrqKeepsItsReceivesInOrder) {
    ibv_srq_init_attr shape{nullptr, {4, 1, 0}};
    const auto srq = own(ibv_create_srq(pd.get(), &shape), ibv_destroy_srq);
    const auto receiver = make_qp(server_cq.get(), srq.get());
    client = make_qp(client_cq.get());
    connect(client.get(), receiver.get());
    ibv_recv_wr wr{};
    ibv_recv_wr* bad = nullptr;
    const auto fill = [&] {
        while (ibv_post_srq_recv(srq.get(), &wr, &bad) == 0) ++wr.wr_id;
        return wr.wr_id;
    };
    const auto receive = [&] {
        post(client.get(), request(IBV_WR_SEND), {});
        await(client_cq.get());
        return await(server_cq.get()).wr_id;
    };
    EXPECT_EQ(fill(), 4U);
    EXPECT_EQ(receive(), 0U);
    ibv_srq_attr smaller{2, 0, 0};
    ibv_srq_attr larger{16, 0, 0};
    EXPECT_EQ(ibv_modify_srq(srq.get(), &smaller, IBV_SRQ_MAX_WR), EINVAL);
    ASSERT_EQ(ibv_modify_srq(srq.get(), &larger, IBV_SRQ_MAX_WR), 0);
    EXPECT_EQ(fill(), 17U);
    for (uint64_t id = 1; id < 17; ++id) EXPECT_EQ(receive(), id);
}

TEST_F(Verbs, ObjectsCanBeDestroyedAfterTheirDeviceIsClosed) {
    post(client.get(), request(IBV_WR_RDMA_WRITE), {});
    context.reset();
    EXPECT_EQ(ibv_destroy_comp_channel(channel.get()), EBUSY);
    EXPECT_EQ(ibv_destroy_cq(client_cq.get()), EBUSY);
    EXPECT_EQ(ibv_dealloc_pd(pd.release()), 0);
    EXPECT_EQ(ibv_dereg_mr(source_mr.release()), 0);
    EXPECT_EQ(ibv_destroy_qp(client.release()), 0);
    EXPECT_EQ(ibv_destroy_cq(client_cq.release()), 0);
}

TEST_F(Verbs, QpsKeepWorkingWhenANewOneJoinsTheirCqs) {
    const auto write = request(IBV_WR_RDMA_WRITE, address_of(target.data), target_mr->rkey);
    std::ranges::copy(pattern(size, 3), source.data);
    for (int i = 0; i < 16; ++i) post(client.get(), write, {sge(*source_mr, 0, size)});
    const auto bridge = make_qp(server_cq.get(), nullptr, IBV_QPT_RC, client_cq.get());
    for (int i = 0; i < 16; ++i) EXPECT_EQ(await(client_cq.get()).status, IBV_WC_SUCCESS);
    EXPECT_EQ(bytes(target.data, size), pattern(size, 3));
    EXPECT_EQ(write_to(address_of(target.data), target_mr->rkey, pattern(8, 4)), IBV_WC_SUCCESS);
}

TEST_F(Verbs, AnMrAnswersAtItsIovaAndAfterReregistration) {
    const auto mr = own(ibv_reg_mr_iova2(pd.get(), target.data + page, page, 0x5000, all_access), ibv_dereg_mr);
    EXPECT_EQ(write_to(0x5010, mr->rkey, pattern(300, 1)), IBV_WC_SUCCESS);
    EXPECT_EQ(bytes(target.data + page + 16, 300), pattern(300, 1));
    const uint32_t old_key = mr->rkey;
    ASSERT_EQ(ibv_rereg_mr(mr.get(), IBV_REREG_MR_CHANGE_TRANSLATION, nullptr, target.data + 3 * page, page, 0), 0);
    EXPECT_EQ(write_to(address_of(mr->addr), old_key, pattern(300, 2)), IBV_WC_SUCCESS);
    EXPECT_EQ(bytes(target.data + 3 * page, 300), pattern(300, 2));
    EXPECT_EQ(write_to(0x5010, old_key, pattern(300, 3)), IBV_WC_REM_ACCESS_ERR);
}

TEST_F(Verbs, AWindowOpensOnlyItsOwnRangeAndHoldsItsMr) {
    const auto window = own(ibv_alloc_mw(pd.get(), IBV_MW_TYPE_1), ibv_dealloc_mw);
    ibv_mw_bind binding{
        0, IBV_SEND_SIGNALED, {target_mr.get(), address_of(target.data + 100), 50, IBV_ACCESS_REMOTE_WRITE}};
    ASSERT_EQ(ibv_bind_mw(server.get(), window.get(), &binding), 0);
    EXPECT_EQ(await(server_cq.get()).opcode, IBV_WC_BIND_MW);
    EXPECT_EQ(ibv_dereg_mr(target_mr.get()), EBUSY);
    EXPECT_EQ(write_to(address_of(target.data + 100), window->rkey, pattern(50, 1)), IBV_WC_SUCCESS);
    EXPECT_EQ(write_to(address_of(target.data + 101), window->rkey, pattern(50, 2)), IBV_WC_REM_ACCESS_ERR);
    EXPECT_EQ(bytes(target.data + 100, 50), pattern(50, 1));
}

TEST_F(Verbs, EveryMemberOfAGroupGetsADatagramOnce) {
    const ibv_gid group{{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff, 239, 9, 9, 9}};
    ibv_ah_attr route = address(group, 0);
    const auto ah = own(ibv_create_ah(pd.get(), &route), ibv_destroy_ah);
    const auto sender = make_qp(client_cq.get(), nullptr, IBV_QPT_UD);
    const std::array members{make_qp(server_cq.get(), nullptr, IBV_QPT_UD),
                             make_qp(server_cq.get(), nullptr, IBV_QPT_UD)};
    bring_up(sender.get(), {}, 0);
    for (const auto& member : members) {
        bring_up(member.get(), {}, 0);
        for (int i = 0; i < 2; ++i) {
            ASSERT_EQ(ibv_attach_mcast(member.get(), &group, 0), 0);
            expect(member.get(), {sge(*target_mr, 0, 100)});
        }
    }
    ibv_send_wr wr = request(IBV_WR_SEND);
    wr.wr.ud = {ah.get(), 0xffffff, qkey};
    for (const uint32_t length : {8, 9}) {
        post(sender.get(), wr, {sge(*source_mr, 0, length)});
        for (size_t i = length - 8; i < 2; ++i) EXPECT_EQ(await(server_cq.get()).byte_len, 40 + length);
        EXPECT_EQ(ibv_detach_mcast(members[length - 8].get(), &group, 0), 0);
    }
}

TEST_F(Verbs, WhatWeLackFailsWithEopnotsupp) {
    const auto refused = [](const void* object) { return object == nullptr && std::exchange(errno, 0) == EOPNOTSUPP; };
    ibv_xrcd_init_attr xrcd{};
    ibv_alloc_dm_attr dm{};
    ibv_td_init_attr td{};
    ibv_parent_domain_init_attr parent{};
    ibv_wq_init_attr wq{};
    ibv_rwq_ind_table_init_attr table{};
    ibv_counters_init_attr counters{};
    ibv_flow_attr flow{};
    ibv_qp_open_attr opening{};
    ibv_cq_init_attr_ex tagged{4, nullptr, nullptr, 0, IBV_WC_EX_WITH_FLOW_TAG};
    ibv_qp_init_attr raw{nullptr, client_cq.get(), client_cq.get(), nullptr, {}, IBV_QPT_RAW_PACKET};
    EXPECT_TRUE(refused(ibv_open_xrcd(context.get(), &xrcd)));
    EXPECT_TRUE(refused(ibv_alloc_dm(context.get(), &dm)));
    EXPECT_TRUE(refused(ibv_alloc_td(context.get(), &td)));
    EXPECT_TRUE(refused(ibv_alloc_parent_domain(context.get(), &parent)));
    EXPECT_TRUE(refused(ibv_create_wq(context.get(), &wq)));
    EXPECT_TRUE(refused(ibv_create_rwq_ind_table(context.get(), &table)));
    EXPECT_TRUE(refused(ibv_create_counters(context.get(), &counters)));
    EXPECT_TRUE(refused(ibv_create_flow(client.get(), &flow)));
    EXPECT_TRUE(refused(ibv_open_qp(context.get(), &opening)));
    EXPECT_TRUE(refused(ibv_create_cq_ex(context.get(), &tagged)));
    EXPECT_TRUE(refused(ibv_create_qp(pd.get(), &raw)));
    EXPECT_TRUE(refused(ibv_alloc_null_mr(pd.get())));
    EXPECT_TRUE(refused(ibv_import_device(context->cmd_fd)));
    EXPECT_TRUE(refused(ibv_import_pd(context.get(), 1)));
    EXPECT_TRUE(refused(ibv_import_mr(pd.get(), 1)));
    EXPECT_TRUE(refused(ibv_import_dm(context.get(), 1)));
    EXPECT_TRUE(refused(ibv_reg_dmabuf_mr(pd.get(), 0, page, 0, 0, 0)));
    ibv_ece ece{};
    ibv_modify_cq_attr moderation{};
    ibv_qp_rate_limit_attr rate{};
    ibv_send_wr segmentation = request(IBV_WR_TSO);
    ibv_send_wr* bad = nullptr;
    for (const int error : {ibv_query_ece(client.get(), &ece), ibv_set_ece(client.get(), &ece),
                            ibv_modify_cq(client_cq.get(), &moderation), ibv_modify_qp_rate_limit(client.get(), &rate),
                            ibv_post_send(client.get(), &segmentation, &bad)}) {
        EXPECT_EQ(error, EOPNOTSUPP);
    }
}

namespace {

ibv_device_attr advertised(ibv_context* context) {
    ibv_device_attr attributes{};
    require(ibv_query_device(context, &attributes) == 0, "ibv_query_device failed");
    return attributes;
}

// Closing the device frees them all.
template <class Make>
int count_until_refused(Make make) {
    const auto context = open_first_device();
    ibv_pd* const pd = ibv_alloc_pd(context.get());
    ibv_cq* const cq = ibv_create_cq(context.get(), 1, nullptr, nullptr, 0);
    int count = 0;
    while (make(pd, cq) != nullptr) ++count;
    EXPECT_EQ(errno, ENOMEM);
    return count;
}

}  // namespace

TEST_F(Limits, Sizes) {
    const ibv_device_attr most = advertised(context.get());
    const auto accepts = [&](ibv_qp_cap wanted) {
        ibv_qp_init_attr shape{nullptr, client_cq.get(), client_cq.get(), nullptr, wanted, IBV_QPT_RC};
        ibv_qp* const qp = ibv_create_qp(pd.get(), &shape);
        EXPECT_TRUE(shape.cap.max_send_wr >= wanted.max_send_wr && shape.cap.max_recv_wr >= wanted.max_recv_wr &&
                    shape.cap.max_send_sge >= wanted.max_send_sge &&
                    shape.cap.max_inline_data >= wanted.max_inline_data);
        return qp != nullptr && ibv_destroy_qp(qp) == 0;
    };
    const auto depth = static_cast<uint32_t>(most.max_qp_wr);
    const auto sges = static_cast<uint32_t>(most.max_sge);
    EXPECT_TRUE(accepts({depth, depth, sges, sges, 944}));
    EXPECT_TRUE(accepts({0, 0, 0, 0, 0}));
    EXPECT_TRUE(accepts({100, 3, 3, 5, 200}));
    for (const ibv_qp_cap& cap :
         {ibv_qp_cap{depth + 1}, {1, depth + 1}, {1, 1, sges + 1}, {1, 1, 1, sges + 1}, {1, 1, 1, 1, 945}}) {
        EXPECT_FALSE(accepts(cap));
    }
    EXPECT_GE(make_cq(most.max_cqe)->cqe, most.max_cqe);
    EXPECT_EQ(ibv_create_cq(context.get(), most.max_cqe + 1, nullptr, nullptr, 0), nullptr);
    ibv_srq_init_attr srq{nullptr,
                          {static_cast<uint32_t>(most.max_srq_wr), static_cast<uint32_t>(most.max_srq_sge), 0}};
    own(ibv_create_srq(pd.get(), &srq), ibv_destroy_srq);
    ++srq.attr.max_wr;
    EXPECT_EQ(ibv_create_srq(pd.get(), &srq), nullptr);
}

TEST_F(Limits, QpsCqsPdsAndSrqs) {
    const ibv_device_attr most = advertised(context.get());
    ibv_qp_init_attr shape{nullptr, nullptr, nullptr, nullptr, {}, IBV_QPT_RC};
    ibv_srq_init_attr srq{nullptr, {1, 1, 0}};
    EXPECT_EQ(count_until_refused([&](ibv_pd* domain, ibv_cq* cq) {
                  shape.send_cq = shape.recv_cq = cq;
                  return ibv_create_qp(domain, &shape);
              }),
              most.max_qp);
    EXPECT_EQ(count_until_refused(
                  [](ibv_pd* domain, ibv_cq*) { return ibv_create_cq(domain->context, 1, nullptr, nullptr, 0); }),
              most.max_cq - 1);
    EXPECT_EQ(count_until_refused([](ibv_pd* domain, ibv_cq*) { return ibv_alloc_pd(domain->context); }),
              most.max_pd - 1);
    EXPECT_EQ(count_until_refused([&](ibv_pd* domain, ibv_cq*) { return ibv_create_srq(domain, &srq); }), most.max_srq);
}

TEST_F(Limits, Mrs) {
    const ibv_device_attr most = advertised(context.get());
    EXPECT_EQ(
        count_until_refused([&](ibv_pd* domain, ibv_cq*) { return ibv_reg_mr_iova2(domain, source.data, 1, 0, 0); }),
        most.max_mr);
    EXPECT_EQ(count_until_refused([](ibv_pd* domain, ibv_cq*) { return ibv_alloc_mw(domain, IBV_MW_TYPE_2); }),
              most.max_mw);
}

}  // namespace verbs

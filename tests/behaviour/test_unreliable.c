/* What is special about UD and UC: address handles, the GRH, Q_Keys and silent drops. */
#include "suite.h"

#include <netinet/in.h>

static void use_global_route(struct link *link)
{
    struct ibv_ah_attr path = path_to(link->side, &link->peer);
    path.is_global = 1;
    link->ah = own(link->side, KIND_AH, ibv_create_ah(link->side->pd, &path));
}

static void expect_route_header(const struct link *link)
{
    const union ibv_gid *from = &link->peer.gid, *to = &link->self.gid;
    const struct ibv_grh *grh = (const struct ibv_grh *)link->data;
    bool ethernet = link->side->port.link_layer == IBV_LINK_LAYER_ETHERNET;
    if (ethernet && IN6_IS_ADDR_V4MAPPED((const struct in6_addr *)to->raw)) {
        /* RoCEv2 puts an IPv4 header in the last 20 bytes. */
        CHECK_EQ(link->data[20], 0x45);
        CHECK_OK(memcmp(link->data + 32, from->raw + 12, 4));
        CHECK_OK(memcmp(link->data + 36, to->raw + 12, 4));
    } else {
        CHECK_EQ(be32toh(grh->version_tclass_flow) >> 28, 6);
        CHECK_OK(memcmp(&grh->sgid, from, sizeof *from));
        CHECK_OK(memcmp(&grh->dgid, to, sizeof *to));
    }
}

PAIR(completion_names_the_sender_well_enough_to_reply, .types = UD, .cases = "plain global")
{
    struct link *link = connect_link(side);
    bool ethernet = side->port.link_layer == IBV_LINK_LAYER_ETHERNET, global = ethernet || is_case(side, "global");
    if (is_case(side, "global"))
        use_global_route(link);
    RECEIVE(link, 1, part(link->buffer, 0, KIB));
    fill(link->data + KIB, 100, side->requester);
    meet(side);
    if (side->requester)
        PERFORM(link, IBV_WR_SEND, .local = part(link->buffer, KIB, 100));
    struct ibv_wc wc = expect_receive(link, 1, 100);
    expect_pattern(link->data + GRH_SIZE, 100, !side->requester);
    CHECK_EQ(wc.src_qp, link->peer.qp_number);
    CHECK_EQ(!!(wc.wc_flags & IBV_WC_GRH), global);
    if (!ethernet)
        CHECK_EQ(wc.slid, link->peer.lid);
    if (global)
        expect_route_header(link);
    if (!side->requester) {
        link->ah =
            own(side, KIND_AH, ibv_create_ah_from_wc(side->pd, &wc, (struct ibv_grh *)link->data, settings.port));
        PERFORM(link, IBV_WR_SEND, .local = part(link->buffer, KIB, 100));
    }
}

static void send_with_qkey(struct link *link, size_t size, uint32_t qkey)
{
    struct request request = REQUEST(IBV_WR_SEND, .local = part(link->buffer, 0, size));
    struct ibv_send_wr wr = send_wr(link, &request), *bad;
    wr.wr.ud.remote_qkey = qkey;
    CHECK_OK(ibv_post_send(link->qp, &wr, &bad));
    expect_completion(link->send_cq, 0, IBV_WC_SUCCESS);
}

PAIR(wrong_qkey_is_dropped, .types = UD, .cases = "explicit own")
{
    struct link *link = connect_link(side);
    RECEIVE(link, 1, part(link->buffer, 0, KIB));
    meet(side);
    if (side->requester) {
        send_with_qkey(link, 1, QKEY + 1);
        /* A Q_Key with its top bit set stands for the sending QP's own. */
        send_with_qkey(link, 2, is_case(side, "own") ? 0x80000000 : QKEY);
    } else {
        expect_receive(link, 1, 2);
    }
}

PAIR(one_qp_reaches_many, .types = UD)
{
    struct link *links[] = {connect_link(side), connect_link(side), connect_link(side)};
    for (size_t i = 0; i < COUNT(links); i++)
        RECEIVE(links[i], i, part(links[i]->buffer, 0, KIB));
    meet(side);
    uint32_t sender = links[0]->peer.qp_number;
    for (size_t i = 0; i < COUNT(links); i++)
        if (side->requester) {
            links[0]->peer.qp_number = links[i]->peer.qp_number;
            PERFORM(links[0], IBV_WR_SEND, .local = part(links[0]->buffer, 0, i));
        } else {
            CHECK_EQ(expect_receive(links[i], i, i).src_qp, sender);
        }
}

PAIR(message_without_a_receive_is_dropped, .types = UC | UD)
{
    struct link *link = connect_link(side), *other = connect_link(side);
    if (side->requester)
        PERFORM(link, IBV_WR_SEND, .local = part(link->buffer, 0, 100));
    /* Nothing says when a drop has happened. A later message and a pause are the best evidence. */
    send_marker(other);
    usleep(100 * 1000);
    send_marker(link);
    CHECK_EQ(state_of(link), IBV_QPS_RTS);
}

PAIR(send_to_a_destroyed_qp_succeeds, .types = UC | UD)
{
    struct link *link = connect_link(side);
    if (!side->requester)
        CHECK_OK(destroy(side, link->qp));
    meet(side);
    for (int id = 0; side->requester && id < 200; id++)
        PERFORM(link, IBV_WR_SEND, .id = id, .local = part(link->buffer, 0, 256));
}

PAIR(bad_write_is_dropped_and_the_qp_lives, .types = UC, .cases = "key range")
{
    struct link *link = connect_link(side);
    struct remote remote = at(link->remote, is_case(side, "range") ? -1 : 0);
    remote.rkey ^= is_case(side, "key");
    if (side->requester) {
        fill(link->data, 10000, 1);
        PERFORM(link, IBV_WR_RDMA_WRITE, .local = part(link->buffer, 0, 10000), .remote = remote);
    }
    send_marker(link);
    expect_only(link->buffer, 0, side->requester ? 10000 : 0, 1);
}

PAIR(uc_takes_any_psn_at_the_start_of_a_message, .types = UC)
{
    struct link *link = introduce_link(side);
    link->self.psn = 1234;
    advance(link, IBV_QPS_RTS);
    send_marker(link);
}

/* IBTA lets a device fail such a request. mlx5, whose handles the adapter never sees, sends it. */
SOLO(address_handle_of_another_domain_serves, .types = UD)
{
    struct link *link = loop_link(side);
    struct ibv_ah_attr path = path_to(side, &link->peer);
    link->ah = own(side, KIND_AH, ibv_create_ah(new_pd(side), &path));
    RECEIVE(link, 1, part(link->buffer, KIB, KIB));
    PERFORM(link, IBV_WR_SEND, .local = part(link->buffer, 0, 8));
    expect_receive(link, 1, 8);
}

SOLO(address_handle_rules, .types = UD)
{
    struct endpoint self = {.gid = side->gid, .lid = side->port.lid};
    struct ibv_pd *pd = new_pd(side);
    struct ibv_ah_attr path = path_to(side, &self);
    struct ibv_ah *ah = own(side, KIND_AH, ibv_create_ah(pd, &path));
    CHECK(ah->pd == pd && ah->context == side->context);
    CHECK_EQ(destroy(side, pd), EBUSY);

    path.port_num = side->device.phys_port_cnt + 1;
    CHECK(!ibv_create_ah(pd, &path));
    path = path_to(side, &self);
    path.is_global = 0;
    if (side->port.link_layer == IBV_LINK_LAYER_ETHERNET)
        CHECK_REFUSED(ibv_create_ah(pd, &path), EINVAL);
}

/* Device, port, GID and P_Key queries. */
#include "suite.h"

SOLO(list_names_the_open_device)
{
    int count = -1, found = 0;
    struct ibv_device **list = ibv_get_device_list(&count);
    CHECK(list && count > 0 && !list[count]);
    for (int i = 0; i < count; i++)
        if (strcmp(ibv_get_device_name(list[i]), ibv_get_device_name(side->context->device)) == 0) {
            CHECK_EQ(ibv_get_device_guid(list[i]), side->device.node_guid);
            found++;
        }
    CHECK_EQ(found, 1);
    ibv_free_device_list(list);
}

SOLO(attributes)
{
    const struct ibv_device_attr *device = &side->device;
    CHECK(device->node_guid && device->phys_port_cnt >= 1 && side->context->num_comp_vectors >= 1);
    CHECK(device->max_qp > 0 && device->max_qp_wr > 0 && device->max_sge > 0 && device->max_qp_rd_atom > 0);
    CHECK(device->max_cq > 0 && device->max_cqe > 0 && device->max_mr > 0 && device->max_pd > 0);
    CHECK(device->max_mr_size >= side->port.max_msg_sz);

    struct ibv_device_attr_ex extended;
    memset(&extended, BLANK, sizeof extended);
    CHECK_OK(ibv_query_device_ex(side->context, NULL, &extended));
    CHECK_EQ(extended.orig_attr.node_guid, device->node_guid);
    CHECK_EQ(extended.orig_attr.max_qp_wr, device->max_qp_wr);
    CHECK_EQ(extended.phys_port_cnt_ex, device->phys_port_cnt);
}

SOLO(port)
{
    struct ibv_port_attr port = side->port;
    CHECK_EQ(port.state, IBV_PORT_ACTIVE);
    CHECK(IBV_MTU_256 <= port.active_mtu && port.active_mtu <= port.max_mtu && port.max_mtu <= IBV_MTU_4096);
    CHECK(port.gid_tbl_len > settings.gid_index && port.max_msg_sz > 4096);
    CHECK(port.link_layer == IBV_LINK_LAYER_ETHERNET || (port.lid > 0 && port.lid < 0xc000));
    CHECK_EQ(ibv_query_port(side->context, 0, &port), EINVAL);
    CHECK_EQ(ibv_query_port(side->context, side->device.phys_port_cnt + 1, &port), EINVAL);
}

SOLO(gid_queries_agree)
{
    static const union ibv_gid empty;
    struct ibv_gid_entry entry, table[256];
    union ibv_gid gid;
    int used = 0;
    CHECK(memcmp(&side->gid, &empty, sizeof empty));
    for (int index = 0; index < side->port.gid_tbl_len; index++) {
        note("index %d", index);
        CHECK_OK(ibv_query_gid(side->context, settings.port, index, &gid));
        bool present = memcmp(&gid, &empty, sizeof gid);
        CHECK_EQ(ibv_query_gid_ex(side->context, settings.port, index, &entry, 0), present ? 0 : ENODATA);
        if (!present)
            continue;
        CHECK_OK(memcmp(&entry.gid, &gid, sizeof gid));
        CHECK(entry.gid_index == (uint32_t)index && entry.port_num == (uint32_t)settings.port);
        used++;
    }
    CHECK_EQ(ibv_query_gid(side->context, settings.port, side->port.gid_tbl_len, &gid), -1);
    CHECK_EQ(ibv_query_gid_ex(side->context, settings.port, side->port.gid_tbl_len, &entry, 0), EINVAL);
    ssize_t listed = ibv_query_gid_table(side->context, table, COUNT(table), 0);
    for (ssize_t i = 0; i < listed; i++)
        used -= table[i].port_num == (uint32_t)settings.port;
    CHECK_EQ(used, 0);
}

SOLO(default_pkey, .needs = MANUAL_STATES)
{
    __be16 pkey;
    CHECK_OK(ibv_query_pkey(side->context, settings.port, 0, &pkey));
    CHECK_EQ(be16toh(pkey) & 0x7fff, 0x7fff);
    CHECK_EQ(ibv_get_pkey_index(side->context, settings.port, pkey), 0);
    CHECK_EQ(ibv_query_pkey(side->context, settings.port, side->port.pkey_tbl_len, &pkey), -1);
}

SOLO(async_fd_follows_o_nonblock)
{
    struct ibv_async_event event;
    CHECK(!readable(side->context->async_fd, 0));
    set_nonblocking(side->context->async_fd);
    CHECK_EQ(ibv_get_async_event(side->context, &event), -1);
    CHECK_EQ(errno, EAGAIN);
}

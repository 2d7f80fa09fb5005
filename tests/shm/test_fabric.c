/* The addresses of the shm device. */
#include "../behaviour/suite.h"

PAIR(every_gid_reaches_every_other, .types = RC | UC | UD)
{
    union ibv_gid gids[2];
    for (int index = 0; index < 2; index++)
        CHECK_OK(ibv_query_gid(side->context, settings.port, index, &gids[index]));
    CHECK(gids[0].raw[0] == 0xfe && gids[1].raw[0] == 0xfd);
    for (int from = 0; from < 2; from++) {
        for (int to = 0; to < 2; to++) {
            struct link *link = introduce_link(side);
            struct ibv_ah_attr path = {.is_global = 1, .port_num = settings.port,
                                       .grh = {.dgid = gids[to], .sgid_index = from, .hop_limit = 1}};
            struct ibv_qp_attr attributes = qp_attributes(link, IBV_QPS_RTR);
            attributes.ah_attr = path;
            link->ah = own(side, KIND_AH, ibv_create_ah(side->pd, &path));
            advance(link, IBV_QPS_INIT);
            CHECK_OK(ibv_modify_qp(link->qp, &attributes, required_mask(side->type, IBV_QPS_RTR)));
            advance(link, IBV_QPS_RTS);
            RECEIVE(link, 1, part(link->buffer, 0, 64));
            meet(side);
            PERFORM(link, IBV_WR_SEND);
            struct ibv_wc wc = expect_receive(link, 1, 0);
            if (side->type != IBV_QPT_UD)
                continue;
            struct ibv_ah_attr back;
            CHECK_OK(ibv_init_ah_from_wc(side->context, settings.port, &wc, (struct ibv_grh *)link->data, &back));
            CHECK(back.grh.sgid_index == to && memcmp(&back.grh.dgid, &gids[from], sizeof *gids) == 0);
        }
    }
}

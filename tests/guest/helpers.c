/* Prints what the string and rate functions answer, to compare one library with another. */
#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>
#include <stdio.h>

/* Each range is that of rdma-core 39, to which later releases only add. */
int main(void)
{
	for (int status = -1; status <= IBV_WC_TM_RNDV_INCOMPLETE; status++)
		puts(ibv_wc_status_str(status));
	for (int event = -1; event <= IBV_EVENT_WQ_FATAL; event++)
		puts(ibv_event_type_str(event));
	for (int event = 0; event <= RDMA_CM_EVENT_TIMEWAIT_EXIT; event++)
		puts(rdma_event_str(event));
	for (int value = -1; value < 10; value++)
		printf("%s, %s\n", ibv_node_type_str(value), ibv_port_state_str(value));
	for (int rate = -1; rate <= IBV_RATE_600_GBPS; rate++) {
		int mbps = ibv_rate_to_mbps(rate), multiple = ibv_rate_to_mult(rate);
		printf("%d %d %d %d\n", mbps, mbps_to_ibv_rate(mbps), multiple, mult_to_ibv_rate(multiple));
	}
	return 0;
}

"""A KV connector that transfers nothing, and whose metadata records the step that it was built for."""

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1


def summarize_step(step):
    new_ids = [request.req_id for request in step.scheduled_new_reqs]
    return new_ids, list(step.scheduled_cached_reqs.req_ids), dict(step.num_scheduled_tokens)


class RecordingConnector(KVConnectorBase_V1):
    def get_num_new_matched_tokens(self, *arguments):
        return 0, False

    def build_connector_meta(self, scheduler_output):
        return summarize_step(scheduler_output)

    def update_state_after_alloc(self, *arguments):
        pass

    start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = update_state_after_alloc

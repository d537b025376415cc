"""`MoeDistributeBuffer`: low-latency dispatch and combine, without gradients."""

import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator
from torch import Tensor

from ds_moe_npu.decode import hccl_buffer
from ds_moe_npu.decode.call import (
    Dispatched,
    LocalTerms,
    Results,
    Tokens,
    check_choice,
    check_local_terms,
    check_typed,
    read_call,
    read_floats,
    read_smoothing,
)
from ds_moe_npu.decode.exchange import Exchange, Unavailable
from ds_moe_npu.decode.shared_memory import SharedMemory
from ds_moe_npu.dispatch import ExpertGroup
from ds_moe_npu.kernels import choose
from ds_moe_npu.utils.log import warn_once
from ds_moe_npu.utils.validation import check_shape


class MoeDistributeBuffer:
    """Sends a few tokens to their experts' ranks, and brings the results back.

    It uses torch_npu's operators on Ascend, shared memory between CPU ranks of one host, and torch.distributed
    elsewhere. All ranks of the group construct it and make the same calls in the same order. It keeps nothing about a
    call, so what a dispatch returns stays valid during later calls.

    Letters: B tokens on this rank, K choices per token, H hidden size, W ranks, E routed experts, e experts on this
    rank. A, the rows that can arrive, is the largest B times W times min(e, K).

    Args:
        group: the expert-parallel process group.
        comm_alg: accepted for compatibility. Each call names its own algorithm.

    Attributes:
        group, rank_id, world_size: the group, this rank's number in it, and its size.
        group_name: on Ascend the name of the buffer's own HCCL communicator, elsewhere the group's name.
    """

    exchange: Exchange

    def __init__(self, group: dist.ProcessGroup, comm_alg: int = 0) -> None:
        self._members: list[int] = []
        self.update_ctx(group)

    def update_ctx(self, new_group: dist.ProcessGroup) -> None:
        """Move to another group, of any size. All ranks of that group call this, or construct a buffer on it."""
        if not isinstance(new_group, dist.ProcessGroup):
            raise TypeError(f"The group should be a process group that this rank belongs to, not {new_group!r}.")
        ep_group = ExpertGroup(new_group, "MoeDistributeBuffer")
        members = dist.get_process_group_ranks(new_group)
        if members == self._members:
            vars(self).pop("exchange", None)  # first, so that the new one can take over its memory
        self.exchange, self._members = open_exchange(ep_group), members
        self.group, self.rank_id, self.world_size = new_group, ep_group.rank, ep_group.size
        self.group_name = self.exchange.group_name

    @property
    def ccl_buffer_size(self) -> int:
        """Bytes of this rank's window: 0 over torch.distributed, and in shared memory before the first call."""
        return self.exchange.window_bytes

    @staticmethod
    def get_ccl_buffer_size(
        world_size: int,
        num_max_dispatch_tokens_per_rank: int,
        hidden: int,
        num_moe_expert: int,
        topk: int,
        num_shared_expert: int = 0,
        num_shared_expert_ranks: int = 0,
        comm_alg: str = "",
    ) -> int:
        """The vendor's reference value for HCCL_BUFFSIZE, in MiB.

        torch_npu's operators, which this buffer calls, need about twice as much. Use `required_hccl_buffsize`.
        """
        shape = world_size, num_max_dispatch_tokens_per_rank, hidden, num_moe_expert, topk
        call = hccl_buffer.largest_call(*shape, num_shared_expert, num_shared_expert_ranks, comm_alg)
        return hccl_buffer.reference_mib(call)

    @staticmethod
    def required_hccl_buffsize(
        world_size: int,
        num_max_dispatch_tokens_per_rank: int,
        hidden: int,
        num_moe_expert: int,
        topk: int,
        num_shared_expert: int = 0,
        num_shared_expert_ranks: int = 0,
        comm_alg: str = "",
        *,
        chip: str | None = None,
    ) -> int:
        """The HCCL_BUFFSIZE, in MiB, that torch_npu's operators need: about twice `get_ccl_buffer_size`.

        `chip` is "A2", "A3" or "950". By default it is this machine's, and "A3" on a machine without one.
        """
        check_choice("chip", chip, (*hccl_buffer.CHIPS, None))
        shape = world_size, num_max_dispatch_tokens_per_rank, hidden, num_moe_expert, topk
        call = hccl_buffer.largest_call(*shape, num_shared_expert, num_shared_expert_ranks, comm_alg)
        return hccl_buffer.required_mib(call, chip or hccl_buffer.default_chip())

    def npu_moe_distribute_dispatch_v2(
        self,
        x: Tensor,
        expert_ids: Tensor,
        moe_expert_num: int,
        *,
        scales: Tensor | None = None,
        x_active_mask: Tensor | None = None,
        expert_scales: Tensor | None = None,
        performance_info: Tensor | None = None,
        quant_mode: int = 0,
        expert_token_nums_type: int = 1,
        expert_shard_type: int = 0,
        shared_expert_num: int = 0,
        shared_expert_rank_num: int = 0,
        global_bs: int = 0,
        comm_alg: str = "",
        zero_expert_num: int = 0,
        copy_expert_num: int = 0,
        const_expert_num: int = 0,
    ) -> Dispatched:
        """Send each token to the ranks of its experts.

        Args:
            x: [B, H] bf16 or fp16; except on Ascend also fp32.
            expert_ids: [B, K] int32 or int64. A token chooses a routed expert at most once.
            moe_expert_num: E. Expert g is on rank `shared_expert_rank_num + g // e`.
            scales: [shared_expert_num + E, H], shared experts first. Multiplies a row before it is quantised.
            x_active_mask: [B] or [B, K] bool. What is False is not sent, and its id is not read.
            expert_scales: [B, K] routing weights. Ascend's A2 and its "hierarchy" algorithm need them here already.
            performance_info: [W] int64, to which the microseconds waited for each rank are added.
            quant_mode: 0, or 2 for int8 rows with one scale each.
            expert_token_nums_type: 1 for counts, 0 for running totals.
            expert_shard_type: always 0: the shared experts are on the first ranks.
            shared_expert_num, shared_expert_rank_num: experts that get every active token, and the ranks that hold
                them and nothing else.
            global_bs: 0 if all ranks have the same B, else the largest B times W.
            comm_alg: Ascend's algorithm: "", "fullmesh", "fullmesh_v1", "fullmesh_v2" or "hierarchy".
            zero_expert_num, copy_expert_num, const_expert_num: experts whose ids follow the routed ones, in this
                order. Nothing is sent to them.

        Returns:
            expand_x: [A, H], by expert, then by source rank, then by slot. Rows past the total are undefined.
            dynamic_scales: [A] fp32, by which int8 rows are to be multiplied.
            expand_idx: opaque; combine's `assist_info_for_combine`.
            expert_token_nums: [e] int64.
            ep_recv_counts: opaque; combine's `ep_send_counts`.
            expand_scales: opaque; combine's `expand_scales`.
        """
        with self.exchange.errors_shared():
            call = read_call(locals(), self.world_size, self.exchange.device.type, "x", "quant_mode")
            check_shape("expert_ids", expert_ids, x.shape[0], "K")
            check_choice("expert_token_nums_type", expert_token_nums_type, (0, 1))
            if expert_scales is not None:
                expert_scales = read_floats("expert_scales", expert_scales, *expert_ids.shape)
            smoothing, totals = read_smoothing(call, scales), expert_token_nums_type == 0
        tokens = Tokens(x, expert_ids, x_active_mask, expert_scales, smoothing, performance_info, totals)
        return self.exchange.dispatch(call, tokens)

    def npu_moe_distribute_combine_v2(
        self,
        expand_x: Tensor,
        expert_ids: Tensor,
        assist_info_for_combine: Tensor,
        ep_send_counts: Tensor,
        expert_scales: Tensor,
        moe_expert_num: int,
        *,
        expand_scales: Tensor | None = None,
        x_active_mask: Tensor | None = None,
        shared_expert_x: Tensor | None = None,
        ori_x: Tensor | None = None,
        const_expert_alpha_1: Tensor | None = None,
        const_expert_alpha_2: Tensor | None = None,
        const_expert_v: Tensor | None = None,
        performance_info: Tensor | None = None,
        comm_quant_mode: int = 0,
        expert_shard_type: int = 0,
        shared_expert_num: int = 0,
        shared_expert_rank_num: int = 0,
        global_bs: int = 0,
        comm_alg: str = "",
        zero_expert_num: int = 0,
        copy_expert_num: int = 0,
        const_expert_num: int = 0,
    ) -> Tensor:
        """Return the experts' rows to their tokens, and add them up in fp32.

        An argument that dispatch has too takes the same value as there.

        Args:
            expand_x: [A, H] floats: the experts' results, in the order of dispatch's rows.
            assist_info_for_combine, ep_send_counts, expand_scales: what dispatch returned for them.
            expert_scales: [B, K] routing weights. Shared experts have the weight 1.
            shared_expert_x: [B, H], added without a weight. Only without shared-expert ranks.
            ori_x: [B, H], the tokens. A copy expert gives `ori_x`.
            const_expert_alpha_1, const_expert_alpha_2, const_expert_v: constant expert c gives
                `alpha_1[c] * ori_x + alpha_2[c] * v[c]`. `v` is [count, H]; the alphas are that or [count].
            comm_quant_mode: 0, or 2 to send int8 with one scale for every 8 values.

        Returns:
            [B, H] in the dtype of `expand_x`. A token without an active choice gets zeros.
        """
        with self.exchange.errors_shared():
            call = read_call(locals(), self.world_size, self.exchange.device.type, "expand_x", "comm_quant_mode")
            check_shape("expand_x", expand_x, call.capacity(self.rank_id), "H")
            check_typed("assist_info_for_combine", assist_info_for_combine, torch.int32, "n")
            check_typed("ep_send_counts", ep_send_counts, torch.int32, "n")
            weights = read_floats("expert_scales", expert_scales, *expert_ids.shape)
            local = LocalTerms(shared_expert_x, ori_x, const_expert_alpha_1, const_expert_alpha_2, const_expert_v)
            check_local_terms(call, expert_ids.shape[0], local)
        opaque = assist_info_for_combine, ep_send_counts, expand_scales
        return self.exchange.combine(
            call, Results(expand_x, expert_ids, x_active_mask, weights, *opaque, performance_info, local)
        )


def open_exchange(ep_group: ExpertGroup, plain: bool = False) -> Exchange:
    """The fastest exchange for this group's device; torch.distributed if `plain`. All ranks get the same one."""
    accelerator = get_accelerator()
    on_cpu = dist.get_backend(ep_group.process_group) == "gloo" or accelerator.device_name() == "cpu"
    device = torch.device("cpu" if on_cpu else accelerator.current_device_name())
    if plain:
        return Exchange(ep_group, device, "moe_npu.backend is 'torch'")
    backend, reason = choose(device.type)
    if device.type != "npu" and backend.name != "ascend":
        return (SharedMemory if on_cpu else Exchange)(ep_group, device)

    from ds_moe_npu.decode.ascend import AscendExchange

    try:
        return AscendExchange(ep_group, device, "" if backend.name == "ascend" else reason)
    except Unavailable as error:
        warn_once(f"the decode buffer runs over torch.distributed, which is slower: {error}.")
        return Exchange(ep_group, device, str(error))

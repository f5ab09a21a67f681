//! One reliable connection that can RDMA-write.

use std::{error::Error, ops::Range, sync::Arc};
use ummunotify::backend::verbs::sideway::ibverbs::{
    address::{AddressHandleAttribute, Gid},
    completion::{BasicCompletionQueue, GenericCompletionQueue, WorkCompletionStatus},
    device::DeviceList,
    device_context::Mtu,
    protection_domain::ProtectionDomain,
    queue_pair::{
        BasicQueuePair, PostSendGuard, QueuePair, QueuePairAttribute, QueuePairState,
        SetScatterGatherEntry, WorkRequestFlags,
    },
    AccessFlags,
};

pub type Result<T> = std::result::Result<T, Box<dyn Error>>;

const PORT: u8 = 1;

/// What the other side needs to connect.
#[derive(Clone, Copy, Default)]
pub struct Endpoint {
    pub gid: [u8; 16],
    pub queue_pair: u32,
}

pub struct Link {
    pub domain: Arc<ProtectionDomain>,
    pub endpoint: Endpoint,
    gid_index: u8,
    queue_pair: BasicQueuePair,
    completions: Arc<BasicCompletionQueue>,
}

impl Link {
    /// Opens the first RDMA device.
    pub fn open() -> Result<Self> {
        const ABSENT: &str = "no RDMA device: in the test VM, pass RDMA=1";
        let context = DeviceList::new().map_err(|_| ABSENT)?.get(0).ok_or(ABSENT)?.open()?;
        let domain = context.alloc_pd()?;
        let completions = context.create_cq_builder().setup_cqe(4).build()?;
        let generic = GenericCompletionQueue::from(completions.clone());
        let mut builder = domain.create_qp_builder();
        let queue_pair = builder.setup_send_cq(generic.clone()).setup_recv_cq(generic).build()?;

        // On RoCE, prefer the address that comes from IPv4 to the link-local ones.
        let table = context.query_gid_table()?;
        let entry = table.iter().min_by_key(|entry| entry.gid().raw[0]).ok_or("no address")?;
        let endpoint = Endpoint { gid: entry.gid().raw, queue_pair: queue_pair.qp_number() };
        Ok(Self { domain, endpoint, gid_index: entry.gid_index() as u8, queue_pair, completions })
    }

    pub fn connect(&mut self, peer: Endpoint) -> Result<()> {
        self.queue_pair.modify(
            QueuePairAttribute::new()
                .setup_state(QueuePairState::Init)
                .setup_pkey_index(0)
                .setup_port(PORT)
                .setup_access_flags(AccessFlags::LocalWrite | AccessFlags::RemoteWrite),
        )?;
        let mut path = AddressHandleAttribute::new();
        path.setup_port(PORT)
            .setup_grh_src_gid_index(self.gid_index)
            .setup_grh_dest_gid(&Gid { raw: peer.gid })
            .setup_grh_hop_limit(1);
        self.queue_pair.modify(
            QueuePairAttribute::new()
                .setup_state(QueuePairState::ReadyToReceive)
                .setup_path_mtu(Mtu::Mtu1024)
                .setup_dest_qp_num(peer.queue_pair)
                .setup_rq_psn(0)
                .setup_max_dest_read_atomic(0)
                .setup_min_rnr_timer(0)
                .setup_address_vector(&path),
        )?;
        self.queue_pair.modify(
            QueuePairAttribute::new()
                .setup_state(QueuePairState::ReadyToSend)
                .setup_sq_psn(0)
                .setup_timeout(18)
                .setup_retry_cnt(7)
                .setup_rnr_retry(7)
                .setup_max_read_atomic(0),
        )?;
        Ok(())
    }

    /// Writes `source` to the peer's `target`, and waits until it has arrived.
    pub fn write(
        &mut self,
        source: Range<usize>,
        lkey: u32,
        target: usize,
        rkey: u32,
    ) -> Result<()> {
        let mut post = self.queue_pair.start_post_send();
        let request =
            post.construct_wr(0, WorkRequestFlags::Signaled).setup_write(rkey, target as u64);
        // SAFETY: The device only reads, from pages that the key has pinned.
        unsafe { request.setup_sge(lkey, source.start as u64, source.len() as u32) };
        post.post()?;
        loop {
            let status =
                self.completions.start_poll().ok().and_then(|mut done| Some(done.next()?.status()));
            match status.map(WorkCompletionStatus::from) {
                Some(WorkCompletionStatus::Success) => return Ok(()),
                Some(failure) => return Err(format!("the write failed: {failure:?}").into()),
                None => std::thread::yield_now(),
            }
        }
    }
}

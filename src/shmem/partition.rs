//! Which partition an id is in, and sets of partitions.

use std::iter;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use rate_limit_core::Id;

pub const PARTITIONS: u32 = u128::BITS;

static SEED: [AtomicU64; 2] = [const { AtomicU64::new(0) }; 2];

pub(super) fn set_seed(seed: [u64; 2]) {
    SEED.iter().zip(seed).for_each(|(half, value)| half.store(value, Relaxed));
}

fn hash(id: Id) -> u64 {
    let ([a, b], id) = (SEED.each_ref().map(|half| half.load(Relaxed)), u128::from_ne_bytes(id.0));
    let product = u128::from(id as u64 ^ a) * u128::from((id >> 64) as u64 ^ b);
    product as u64 ^ (product >> 64) as u64
}

/// The same in every table and every process, until the server restarts.
pub fn partition_of(id: Id) -> u32 {
    (hash(id) % u64::from(PARTITIONS)) as u32
}

pub(super) fn bucket_of(id: Id, bucket_count: usize) -> usize {
    (hash(id) / u64::from(PARTITIONS)) as usize & bucket_count.wrapping_sub(1)
}

/// A set of partitions.
#[derive(Clone, Copy)]
pub struct Partitions(u128);

impl Partitions {
    pub const NONE: Self = Self(0);

    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    pub fn contains(self, partition: u32) -> bool {
        self.0.unbounded_shr(partition) & 1 == 1
    }

    /// In ascending order.
    pub fn iter(self) -> impl Iterator<Item = u32> {
        let sets = iter::successors(Some(self.0), |set| Some(set & set.wrapping_sub(1)));
        sets.take_while(|&set| set != 0).map(u128::trailing_zeros)
    }
}

impl FromIterator<u32> for Partitions {
    fn from_iter<I: IntoIterator<Item = u32>>(numbers: I) -> Self {
        Self(numbers.into_iter().fold(0, |set, number| set | 1 << (number % PARTITIONS)))
    }
}

/// A set of partitions in shared memory. Each one's membership changes atomically.
#[derive(Default)]
#[repr(C)]
pub(super) struct AtomicPartitions([AtomicU64; 2]);

impl AtomicPartitions {
    pub fn load(&self) -> Partitions {
        Partitions(u128::from(self.0[0].load(SeqCst)) | u128::from(self.0[1].load(SeqCst)) << 64)
    }

    pub fn store(&self, partitions: Partitions) {
        self.0[0].store(partitions.0 as u64, SeqCst);
        self.0[1].store((partitions.0 >> 64) as u64, SeqCst);
    }

    pub fn insert(&self, partition: u32) {
        self.0[partition as usize / 64 % 2].fetch_or(1 << (partition % 64), SeqCst);
    }

    pub fn remove(&self, partition: u32) {
        self.0[partition as usize / 64 % 2].fetch_and(!(1 << (partition % 64)), SeqCst);
    }
}

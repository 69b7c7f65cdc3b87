//! Keeps the memory of one huge product for the next.
//!
//! Linux's allocators map so large a block afresh. The page faults for a language model's logits then
//! take up to twice as long as their product. The spare block's pages are the system's to take back.

#![allow(unsafe_code)]

use std::mem::{ManuallyDrop, MaybeUninit};
use std::ptr::NonNull;
use std::sync::{Mutex, MutexGuard, PoisonError};

use burn_std::{AccessError, AccessPolicy, AllocationController, AllocationProperty, Bytes};
use bytemuck::{Pod, allocation::try_cast_vec};

/// glibc reuses smaller blocks by itself.
const HUGE_BYTES: usize = 32 << 20;

/// It has a capacity and no values.
static SPARE: Mutex<Vec<f32>> = Mutex::new(Vec::new());

fn spare() -> MutexGuard<'static, Vec<f32>> {
    SPARE.lock().unwrap_or_else(PoisonError::into_inner)
}

fn is_huge<T>(len: usize) -> bool {
    cfg!(target_os = "linux") && len * size_of::<T>() >= HUGE_BYTES
}

/// An empty vector with room for `len` values.
pub(super) fn room_for<T: Pod>(len: usize) -> Vec<T> {
    if !is_huge::<T>(len) {
        return Vec::with_capacity(len);
    }
    // One that does not fit is freed first, and a much larger one would live as long as the product.
    let spare = try_cast_vec(std::mem::take(&mut *spare())).ok();
    let fitting = spare.filter(|spare: &Vec<T>| (len..2 * len).contains(&spare.capacity()));
    fitting.unwrap_or_else(|| {
        let mut room = Vec::with_capacity(len);
        super::pages::ask_for_huge_pages(room.spare_capacity_mut());
        room
    })
}

/// A product's bytes, which become the spare block when they are dropped.
pub(crate) fn reusable<T: Pod + Send + Sync>(values: Vec<T>) -> Bytes {
    if !is_huge::<T>(values.len()) {
        return Bytes::from_elems(values);
    }
    let len = size_of_val(&values[..]);
    match try_cast_vec(values) {
        // SAFETY: the vector has that many bytes of values.
        Ok(floats) => unsafe { Bytes::from_controller(Box::new(Lent(floats)), len) },
        Err((_, values)) => Bytes::from_elems(values),
    }
}

struct Lent(Vec<f32>);

impl AllocationController for Lent {
    fn alloc_align(&self) -> usize {
        align_of::<f32>()
    }

    fn property(&self) -> AllocationProperty {
        AllocationProperty::Native
    }

    unsafe fn memory_mut(
        &mut self,
        _: AccessPolicy,
    ) -> Result<&mut [MaybeUninit<u8>], AccessError> {
        let (start, len) = (self.0.as_mut_ptr().cast(), self.capacity());
        // SAFETY: these are the bytes that the vector has allocated.
        Ok(unsafe { std::slice::from_raw_parts_mut(start, len) })
    }

    fn memory(&self, _: AccessPolicy) -> Result<&[MaybeUninit<u8>], AccessError> {
        // SAFETY: these are the bytes that the vector has allocated.
        Ok(unsafe { std::slice::from_raw_parts(self.0.as_ptr().cast(), self.capacity()) })
    }

    fn capacity(&self) -> usize {
        self.0.capacity() * size_of::<f32>()
    }

    fn try_detach(&mut self) -> Option<NonNull<u8>> {
        let mut values = ManuallyDrop::new(std::mem::take(&mut self.0));
        NonNull::new(values.as_mut_ptr().cast())
    }
}

impl Drop for Lent {
    fn drop(&mut self) {
        let mut block = std::mem::take(&mut self.0);
        block.clear();
        if block.capacity() > 0 {
            super::pages::offer_back(block.spare_capacity_mut());
            let _freed_after_the_lock = std::mem::replace(&mut *spare(), block);
        }
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    const LEN: usize = HUGE_BYTES / size_of::<f32>();

    fn product(len: usize, value: f32) -> Bytes {
        let mut values = room_for(len);
        values.extend(vec![value; len]);
        reusable(values)
    }

    fn holds(bytes: &Bytes, len: usize, value: f32) -> bool {
        bytes[..] == *bytemuck::cast_slice::<_, u8>(&vec![value; len])
    }

    #[test]
    fn a_block_is_reused_only_after_its_product_is_gone() {
        let (first, second) = (product(LEN + 7, 1.0), product(LEN, 2.0));
        assert!(holds(&first, LEN + 7, 1.0) && holds(&second, LEN, 2.0));
        let (address, copy) = (first.as_ptr(), first.clone());
        drop(first);
        assert_eq!(spare().capacity(), LEN + 7);
        let third = product(LEN, 3.0);
        assert_eq!(third.as_ptr(), address);
        assert!(holds(&third, LEN, 3.0) && holds(&copy, LEN + 7, 1.0));

        // A vector that takes the block over frees it.
        let values = third.try_into_vec::<f32>().ok().unwrap();
        assert_eq!((values.len(), values[LEN - 1]), (LEN, 3.0));
        drop(values);
        assert_eq!(spare().capacity(), 0);

        drop(second);
        assert!(room_for::<f32>(LEN + 1).capacity() > LEN);
        assert_eq!(spare().capacity(), 0);
    }
}

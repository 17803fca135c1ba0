//! Sorts. An *entry* is a key and its position as one integer, so no two are equal, and an unstable
//! sort of entries is a stable one of keys.
//!
//! Where few of a line's keys are wanted, most are passed over as soon as they are seen to be too great.
//! Where there are fewer lines than threads, each line is cut into *parts*.

use std::marker::PhantomData;
use std::ops::Range;

use pleach_graph::{Dim, Sizes};
use pleach_kernel::{DeviceError, Kernel, Role, Ty, Value};

use super::stretches::{Stretch, TASK_VALUES, patches, share, tasks_for};
use crate::launch::{Call, Launcher, Needs, Prepared, Worker};
use crate::machine::Machine;
use crate::tiles::map::{BoundTileMap, TileMap};

/// How many keys are compared with the bound at once.
const GROUP: usize = 16;

trait Key: Copy + Ord + Send + Sync + 'static {
    type Entry: Copy + Ord;

    fn entry(self, position: usize) -> Self::Entry;
    fn of(entry: Self::Entry) -> Self;
    fn position(entry: Self::Entry) -> i64;
}

macro_rules! keys {
    ($($key:ty: $entry:ty),*) => {$(
        impl Key for $key {
            type Entry = $entry;

            fn entry(self, position: usize) -> $entry {
                <$entry>::from(self) << u32::BITS | position as $entry
            }

            fn of(entry: $entry) -> Self {
                (entry >> u32::BITS) as Self
            }

            fn position(entry: $entry) -> i64 {
                (entry as u32).into()
            }
        }
    )*};
}

keys!(i32: i64, i64: i128);

struct Sort<K> {
    keys: TileMap,
    /// The number of lines, their length, and how many of each are wanted.
    shape: [Dim; 3],
    key: PhantomData<K>,
}

struct SizedSort<K> {
    keys: BoundTileMap,
    lines: usize,
    length: usize,
    wanted: usize,
    /// A power of two.
    parts: usize,
    tasks: usize,
    key: PhantomData<K>,
}

/// The least keys so far, among others.
struct Selection<'a, K: Key> {
    room: &'a mut [K::Entry],
    held: usize,
    wanted: usize,
    /// A later key is not wanted unless it is less than this.
    bound: Option<K>,
}

pub(crate) fn compile(
    machine: &Machine,
    kernel: &Kernel,
    key: Value,
) -> Result<Box<dyn Launcher>, DeviceError> {
    let keys = TileMap::new(machine, kernel, [Role::Row, Role::Depth], None, Some(key))?;
    let shape = [Role::Row, Role::Depth, Role::Column].map(|role| kernel.extent(role));
    Ok(match kernel.body.ty(key) {
        Ty::I64 => Box::new(Sort::<i64> { keys, shape, key: PhantomData }),
        _ => Box::new(Sort::<i32> { keys, shape, key: PhantomData }),
    })
}

impl<K: Key> Launcher for Sort<K> {
    fn code(&self) -> String {
        self.keys.code()
    }

    fn prepare(&self, machine: &Machine, sizes: &Sizes) -> Result<Box<dyn Prepared>, DeviceError> {
        let [lines, length, wanted] = self.shape.each_ref().map(|dim| sizes.size(dim));
        let (lines, length, wanted) = (lines?, length?, wanted?);
        if wanted > length {
            return Err(DeviceError::Validation(format!("{length} keys have no first {wanted}")));
        }
        let lines = if wanted == 0 { 0 } else { lines };
        let spare = (machine.threads / lines.max(1)).next_power_of_two();
        let parts = spare.min(1 << (length / (2 * TASK_VALUES)).max(1).ilog2());
        let (keys, tasks) = (self.keys.bind(sizes)?, tasks_for(lines, length, machine.threads));
        Ok(Box::new(SizedSort::<K> { keys, lines, length, wanted, parts, tasks, key: PhantomData }))
    }
}

impl<K: Key> Prepared for SizedSort<K> {
    fn needs(&self) -> Needs {
        let bytes = self.room().saturating_mul(size_of::<K::Entry>());
        let workspace = self.keys.workspace();
        match self.parts {
            1 => Needs { shared: 0, per_worker: bytes, workspace },
            parts => Needs { shared: bytes * parts * self.lines, per_worker: 0, workspace },
        }
    }

    unsafe fn run(&self, call: &Call<'_>) {
        // SAFETY: the caller's promise.
        unsafe {
            match self.parts {
                _ if self.lines == 0 => {}
                1 => self.by_lines(call),
                _ => self.by_parts(call),
            }
        }
    }
}

/// # Safety
/// That of [`Prepared::run`], for each unsafe function.
impl<K: Key> SizedSort<K> {
    /// The entries that the selection from one part may hold.
    fn room(&self) -> usize {
        self.length.div_ceil(self.parts).min(2 * self.wanted + 3 * GROUP)
    }

    unsafe fn by_lines(&self, call: &Call<'_>) {
        call.parallel(self.tasks, |task, worker| {
            // SAFETY: the scratch has this room, and each task has lines of its own.
            unsafe {
                let room = entries::<K>(worker.scratch, 0..self.room());
                let block = [share(self.lines, task, self.tasks), 0..self.length];
                self.select(call, worker, block, room, |line, least| {
                    self.finish(call, line, 0, least)
                });
            }
        });
    }

    /// Selects from each part. Then the wanted entries are parted about their median, and the halves
    /// about theirs, until each thread has its share to sort.
    unsafe fn by_parts(&self, call: &Call<'_>) {
        let Self { lines, length, wanted, parts, .. } = *self;
        let of_line = |line: usize, Range { start, end }| {
            let first = line * parts * self.room();
            // SAFETY: the shared memory has this room for each line, and the tasks below take
            // different parts of it.
            unsafe { entries::<K>(call.shared, first + start..first + end) }
        };
        call.parallel(lines * parts, |task, worker| {
            let (line, part) = (task / parts, task % parts);
            let room = of_line(line, part * self.room()..(part + 1) * self.room());
            let block = [line..line + 1, share(length, part, parts)];
            // SAFETY: the caller's promise.
            unsafe { self.select(call, worker, block, room, |_, _| {}) };
        });
        call.parallel(lines, |line, _| {
            let (all, mut held) = (of_line(line, 0..parts * self.room()), 0);
            for part in 0..parts {
                let (start, count) =
                    (part * self.room(), share(length, part, parts).len().min(wanted));
                all.copy_within(start..start + count, held);
                held += count;
            }
            bring_forward(&mut all[..held], wanted);
        });
        let mut shares = 1;
        while shares < parts && wanted / shares >= TASK_VALUES {
            call.parallel(lines * shares, |task, _| {
                let own = of_line(task / shares, share(wanted, task % shares, shares));
                bring_forward(own, share(wanted, 2 * (task % shares), 2 * shares).len());
            });
            shares *= 2;
        }
        call.parallel(lines * shares, |task, _| {
            let (line, own) = (task / shares, share(wanted, task % shares, shares));
            // SAFETY: each task has its own places in the output.
            unsafe { self.finish(call, line, own.start, of_line(line, own)) };
        });
    }

    /// Gives `take` the wanted entries of each line of a block, in no order, at the start of `room`.
    unsafe fn select(
        &self,
        call: &Call<'_>,
        worker: &Worker,
        [lines, within]: [Range<usize>; 2],
        room: &mut [K::Entry],
        take: impl Fn(usize, &mut [K::Entry]),
    ) {
        let mut selection = Selection::<K> { room, held: 0, wanted: self.wanted, bound: None };
        let mut stretch = Stretch::<K>::new();
        for [rows, columns] in patches(lines, within.clone()) {
            // SAFETY: the caller's promise.
            let keys = unsafe { stretch.fill(&self.keys, call, worker, [&rows, &columns]) };
            for (line, keys) in rows.zip(keys.chunks(columns.len())) {
                selection.offer(keys, columns.start);
                if columns.end == within.end {
                    take(line, selection.take());
                }
            }
        }
    }

    /// Writes the positions of `entries` in order, from place `first` of `line`.
    unsafe fn finish(&self, call: &Call<'_>, line: usize, first: usize, entries: &mut [K::Entry]) {
        entries.sort_unstable();
        let output = call.output(0).cast::<i64>();
        for (place, &entry) in (line * self.wanted + first..).zip(&*entries) {
            // SAFETY: the line has a place for each wanted entry.
            unsafe { output.add(place).write(K::position(entry)) };
        }
    }
}

impl<K: Key> Selection<'_, K> {
    /// Takes note of a stretch of `keys`, the first of which is at `first`.
    fn offer(&mut self, keys: &[K], first: usize) {
        for (first, group) in (first..).step_by(GROUP).zip(keys.chunks(GROUP)) {
            let bound = self.bound;
            if bound.is_some_and(|bound| !group.iter().fold(false, |any, &key| any | (key < bound)))
            {
                continue;
            }
            for (position, &key) in (first..).zip(group) {
                self.room[self.held] = key.entry(position);
                self.held += usize::from(bound.is_none_or(|bound| key < bound));
            }
            if self.held >= 2 * self.wanted + 2 * GROUP {
                let (_, &mut last, _) = self.room[..self.held].select_nth_unstable(self.wanted - 1);
                (self.held, self.bound) = (self.wanted, Some(K::of(last)));
            }
        }
    }

    /// The wanted entries. It is then ready for another line.
    fn take(&mut self) -> &mut [K::Entry] {
        let held = std::mem::take(&mut self.held);
        self.bound = None;
        bring_forward(&mut self.room[..held], self.wanted);
        &mut self.room[..held.min(self.wanted)]
    }
}

/// Puts the `count` least of `entries` first.
fn bring_forward<E: Ord>(entries: &mut [E], count: usize) {
    if count < entries.len() {
        entries.select_nth_unstable(count);
    }
}

/// # Safety
/// `memory` must have room for these entries, which nothing else may use meanwhile.
unsafe fn entries<'a, K: Key>(memory: *mut u8, range: Range<usize>) -> &'a mut [K::Entry] {
    // SAFETY: the caller's promise. Any bits are an entry.
    unsafe {
        std::slice::from_raw_parts_mut(memory.cast::<K::Entry>().add(range.start), range.len())
    }
}

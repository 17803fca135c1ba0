//! Loads and stores. Buffers hold plain words, and elements of every dtype are packed into those.

use pleach_graph::{DType, Dim};
use pleach_kernel::{Operand, Slot, Ty};

use super::scalar::all_ones;
use super::{Linear, Shader};
use crate::codegen::program::Access;

const COMPONENTS: [&str; 4] = ["x", "y", "z", "w"];

/// The element at `base + offset`, which exists where `guard` holds.
pub(super) struct Place {
    pub base: Linear,
    pub offset: i64,
    pub guard: Option<String>,
}

/// Lanes whose elements lie in one unit.
struct Unit {
    /// Its position, in units.
    at: Linear,
    /// Each lane, and its element's position within the unit.
    lanes: Vec<(usize, usize)>,
}

impl Shader<'_> {
    /// An expression for unit `at` of a buffer of `bytes`: a `u32`, or a vector of 2 or 4 `words`.
    pub fn read(&mut self, slot: Slot, bytes: &Dim, words: u32, at: &str) -> String {
        let access = self.access(slot, bytes);
        self.pass.accesses[access].reads |= words;
        format!("read{access}x{words}({at})")
    }

    /// A statement that writes 1, 2 or 4 `words` as unit `at` of a buffer of `bytes`.
    pub fn write(&mut self, slot: Slot, bytes: &Dim, at: &str, words: &[String]) -> String {
        let (access, count) = (self.access(slot, bytes), words.len());
        self.pass.accesses[access].writes |= count as u32;
        match words {
            [word] => format!("write{access}x1({at}, {word});"),
            _ => format!("write{access}x{count}({at}, vec{count}({}));", words.join(", ")),
        }
    }

    /// Does the atomic `op`, `Add` or `Max`, to word `at` of a buffer of `bytes`, and gives what it was.
    pub fn update_word(
        &mut self,
        slot: Slot,
        bytes: &Dim,
        op: &str,
        at: &str,
        word: &str,
    ) -> String {
        let access = self.access(slot, bytes);
        self.pass.accesses[access].updates = true;
        self.keep_unwritten(slot);
        self.snapshot(&format!("atomic{op}{access}({at}, {word})"))
    }

    /// The words that hold `values` as consecutive elements of `dtype`. They must fill whole words.
    pub fn pack(&mut self, dtype: DType, values: &[String]) -> Vec<String> {
        match dtype.size() {
            4.. => values.iter().flat_map(|value| self.words(Ty::of(dtype), value)).collect(),
            size => values.chunks(4 / size).map(|values| self.pack_word(dtype, values)).collect(),
        }
    }

    pub fn keep_unwritten(&mut self, slot: Slot) {
        let same = self.pass.accesses.iter_mut().filter(|access| access.slot == slot);
        same.for_each(|access| access.partial = true);
    }

    /// The elements at `places`, widened; 0 where a guard fails.
    pub(super) fn load_elements(
        &mut self,
        slot: Slot,
        operand: &Operand,
        places: &[Place],
    ) -> Vec<String> {
        let (size, bytes) = (operand.dtype.size(), operand.bytes());
        let fits = |words: &usize| {
            4 * words >= size && (*words == 1 || bytes.is_multiple_of(4 * *words as i64))
        };
        let choices: Vec<_> = ([4, 2, 1].into_iter().filter(fits))
            .filter_map(|words| Some((words, units(places, 4 * words / size)?)))
            .collect();
        let narrowest = choices.last().map_or(0, |(_, units)| units.len());
        let fewest = choices.iter().min_by_key(|(_, units)| units.len());
        let Some((words, units)) =
            fewest.filter(|(_, units)| units.len() < narrowest).or(choices.last())
        else {
            return places
                .iter()
                .map(|place| self.load_part(slot, operand, place, Self::hold))
                .collect();
        };

        let mut values = vec![String::new(); places.len()];
        for unit in units {
            let guards = unit.lanes.iter().map(|&(lane, _)| places[lane].guard.as_deref());
            let mut guards: Vec<_> = guards.collect::<Option<_>>().unwrap_or_default();
            guards.dedup();
            let mut at = self.sum(&unit.at);
            if !guards.is_empty() {
                at = format!("select(0u, {at}, {})", guards.join(" | "));
            }
            let read = self.read(slot, &bytes, *words as u32, &at);
            let held = self.hold(read, *words as u32);
            for &(lane, within) in &unit.lanes {
                let first = within * size / 4;
                let element: Vec<_> = (first..first + size.div_ceil(4))
                    .map(|word| match words {
                        1 => held.clone(),
                        _ => format!("{held}.{}", COMPONENTS[word]),
                    })
                    .map(|word| self.zero_unless(&places[lane].guard, word))
                    .collect();
                values[lane] = self.unpack(operand.dtype, &element, within * size % 4 * 8);
            }
        }
        values
    }

    /// The elements at `places` of a buffer that this thread also writes.
    pub(super) fn read_current(
        &mut self,
        slot: Slot,
        operand: &Operand,
        places: &[Place],
    ) -> Vec<String> {
        let snapshot = |shader: &mut Self, read: String, _| shader.snapshot(&read);
        places.iter().map(|place| self.load_part(slot, operand, place, snapshot)).collect()
    }

    /// One element, wherever in its word it is.
    fn load_part(
        &mut self,
        slot: Slot,
        operand: &Operand,
        place: &Place,
        name: fn(&mut Self, String, u32) -> String,
    ) -> String {
        let (dtype, size) = (operand.dtype, operand.dtype.size());
        let at = self.element(place);
        let at = match &place.guard {
            Some(guard) => self.bind(format!("select(0u, {at}, {guard})")),
            None => at,
        };
        let unit = format!("{at} / {}u", (4 / size).max(1));
        let read = self.read(slot, &operand.bytes(), size.div_ceil(4) as u32, &unit);
        let held = name(self, read, size.div_ceil(4) as u32);
        let words = match size {
            8 => vec![format!("{held}.x"), format!("{held}.y")],
            4 => vec![held],
            _ => vec![self.bind(format!("{held} >> ({at} % {}u * {}u)", 4 / size, 8 * size))],
        };
        let words: Vec<_> =
            words.into_iter().map(|word| self.zero_unless(&place.guard, word)).collect();
        self.unpack(dtype, &words, 0)
    }

    /// Writes `values` to `places`, narrowed.
    pub(super) fn store_elements(
        &mut self,
        slot: Slot,
        operand: &Operand,
        places: &[Place],
        values: &[String],
    ) {
        let (dtype, size, bytes) = (operand.dtype, operand.dtype.size(), operand.bytes());
        let whole = [4, 2, 1].into_iter().filter(|words| 4 * words >= size).find_map(|words| {
            let count = 4 * words / size;
            let is_full =
                |unit: &Unit| (0..count).all(|at| unit.lanes.iter().any(|lane| lane.1 == at));
            units(places, count).filter(|units| units.iter().all(is_full))
        });
        let Some(units) = whole else {
            let access = self.access(slot, &bytes);
            self.pass.accesses[access].patches |= size as u32;
            for (place, value) in places.iter().zip(values) {
                let (at, bits) =
                    (self.element(place), self.pack_word(dtype, std::slice::from_ref(value)));
                self.when(&[&place.guard], |shader| {
                    emit!(shader, "patch{access}x{size}({at}, {bits});")
                });
            }
            return;
        };
        for mut unit in units {
            unit.lanes.sort_by_key(|&(_, within)| within);
            unit.lanes.dedup_by_key(|&mut (_, within)| within);
            let values: Vec<_> = unit.lanes.iter().map(|&(lane, _)| values[lane].clone()).collect();
            let (at, words) = (self.sum(&unit.at), self.pack(dtype, &values));
            let write = self.write(slot, &bytes, &at, &words);
            self.when(&[&places[unit.lanes[0].0].guard], |shader| shader.line(&write));
        }
    }

    fn access(&mut self, slot: Slot, bytes: &Dim) -> usize {
        let is_same = |access: &Access| access.slot == slot && access.bytes == *bytes;
        let accesses = &mut self.pass.accesses;
        accesses.iter().position(is_same).unwrap_or_else(|| {
            accesses.push(Access::new(slot, bytes.clone()));
            accesses.len() - 1
        })
    }

    fn element(&mut self, place: &Place) -> String {
        let mut at = place.base.clone();
        at.offset = at.offset + place.offset;
        self.sum(&at)
    }

    /// The 0 is hidden, since a compiler that sees it takes `0 * x` to be 0.
    fn zero_unless(&mut self, guard: &Option<String>, word: String) -> String {
        match guard {
            Some(guard) => self.bind(format!("select(zero, {word}, {guard})")),
            None => word,
        }
    }

    /// The element that starts at bit `shift` of `words`.
    fn unpack(&mut self, dtype: DType, words: &[String], shift: usize) -> String {
        let word = &words[0];
        let expression = match dtype {
            DType::F16 => {
                let pair = self.bind(format!("unpack2x16float({word})"));
                self.unpacked.insert(pair.clone(), word.clone());
                return format!("{pair}.{}", COMPONENTS[shift / 16]);
            }
            DType::BF16 if shift == 0 => format!("bitcast<f32>({word} << 16u)"),
            DType::BF16 => format!("bitcast<f32>({word} & 0xffff0000u)"),
            DType::I8 | DType::I16 => {
                format!("extractBits(bitcast<i32>({word}), {shift}u, {}u)", 8 * dtype.size())
            }
            DType::U8 | DType::U16 => format!("i32(({word} >> {shift}u) & {}u)", all_ones(dtype)),
            DType::Bool => format!("({word} & {:#x}u) != 0u", 255_u32 << shift),
            _ => self.of_words(Ty::of(dtype), words),
        };
        let element = self.bind(expression);
        self.bytes.extend((dtype == DType::I8).then(|| (element.clone(), (word.clone(), shift))));
        element
    }

    /// A word with `values` in its low bits and zeros above.
    fn pack_word(&mut self, dtype: DType, values: &[String]) -> String {
        if dtype == DType::F16 {
            if let [low, high] = values
                && let Some(pair) =
                    low.strip_suffix(".x").filter(|&pair| high.strip_suffix(".y") == Some(pair))
                && let Some(word) = self.unpacked.get(pair)
            {
                return word.clone();
            }
            let [low, high] = [values.first(), values.get(1)].map(|value| match value {
                Some(value) if self.prepared.caps.packs_to_nearest => value.clone(),
                Some(value) => self.narrow(dtype, value),
                None => "0f".to_owned(),
            });
            return self.bind(format!("pack2x16float(vec2({low}, {high}))"));
        }
        if let (DType::I8, [first, _, _, _]) = (dtype, values)
            && let Some((word, _)) = self.bytes.get(first)
            && (values.iter().enumerate())
                .all(|(at, own)| self.bytes.get(own) == Some(&(word.clone(), 8 * at)))
        {
            return word.clone();
        }
        let parts = values.iter().enumerate().map(|(position, value)| {
            let bits = match dtype {
                DType::BF16 => format!("(bitcast<u32>({}) >> 16u)", self.narrow(dtype, value)),
                DType::Bool => format!("u32({value})"),
                _ => format!("(bitcast<u32>({value}) & {}u)", all_ones(dtype)),
            };
            format!("({bits} << {}u)", position * 8 * dtype.size())
        });
        self.bind(parts.collect::<Vec<_>>().join(" | "))
    }
}

/// The units of `count` elements that hold `places`, if each place has a known position in its unit.
fn units(places: &[Place], count: usize) -> Option<Vec<Unit>> {
    let count = count as i64;
    let mut units: Vec<Unit> = Vec::new();
    for (lane, place) in places.iter().enumerate() {
        let mut at = place.base.exact_div(count)?;
        at.offset = at.offset + place.offset.div_euclid(count);
        let lane = (lane, place.offset.rem_euclid(count) as usize);
        match units.iter_mut().find(|unit| unit.at == at) {
            Some(unit) => unit.lanes.push(lane),
            None => units.push(Unit { at, lanes: vec![lane] }),
        }
    }
    Some(units)
}

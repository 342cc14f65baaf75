// The operator of `simulator.py` in machine code. Each thread has scratch simulations of its own.
// Its compiler is given the lists NUMBERS, of names, and RESULTS, of members of `data`.
#include <mujoco/mjbatch.h>
#include <mujoco/mujoco.h>

#include <cmath>
#include <cstdint>
#include <cstring>
#include <map>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <vector>

namespace {

using Word = int64_t;

struct Model {
  const mjModel* model;
  Word width;               // of a state
  std::vector<Word> sizes;  // of the results
};

std::mutex lock;
std::map<Word, Model> models;

Model model_of(Word key) {
  const std::lock_guard guard(lock);
  return models.at(key);
}

// The Python package has MuJoCo time its stages, which takes a seventh of a small robot's step.
// Nobody can read the timers of our simulations. All others in the process keep theirs.
thread_local bool is_ours = false;
const mjfTime their_clock = mjcb_time;
const mjfTime our_clock = mjcb_time = [] { return is_ours || !their_clock ? 0 : their_clock(); };

struct Field {
  mjtNum* rows;
  int size;
};

struct Batch {
  std::unique_ptr<mjBatch, void (*)(mjBatch*)> batch{nullptr, mjb_deleteBatch};
  const Model of;
  std::vector<Field> numbers;
  std::vector<mjtNum> applied;  // the numbers that each simulation's constants follow from
  Word rows;

  Batch(Word key, Word size, Word numbers_size)
      : of(model_of(key)), applied(numbers_size, NAN), rows(size / of.width) {
    const mjBatchConfig alone{1, 0};
    char error[500];
    batch.reset(mjb_makeBatch(of.model, rows, &alone, error, sizeof error));
    if (!batch) throw std::runtime_error(error);
    Word total = 0;
    for (const char* name : {NUMBERS}) {
      int size;
      void* const data = mjb_expand(batch.get(), name, &size, nullptr);
      if (data) numbers.push_back({(mjtNum*)data, size}), total += size;
    }
    if (total * rows != numbers_size) throw std::runtime_error("MuJoCo lacks one of our fields");
  }

  void apply(int row, const mjtNum* given) {
    const Word width = applied.size() / rows;
    mjtNum* const known = &applied[row * width];
    if (std::equal(known, known + width, given += row * width)) return;
    *known = NAN;
    for (Word k = 0; k < width; ++k) {
      if (!std::isfinite(given[k])) throw std::runtime_error("The model's numbers can't be used");
    }
    const mjtNum* next = given;
    for (const Field& x : numbers) mju_copy(x.rows + row * x.size, next, x.size), next += x.size;
    if (mjb_setConst(batch.get(), &row, 1)) throw std::runtime_error(mjb_error(batch.get(), row));
    mju_copy(known, given, width);
  }
};

struct Work {
  const Model& of;
  Word steps;
  const mjtNum* controls;
  mjtNum* results;  // those of the first row
};

void advance(const mjModel* model, mjData* data, int row, void* argument) {
  const Work& work = *(Work*)argument;
  mju_copy(data->ctrl, work.controls + row * model->nu, model->nu);
  if (!work.steps) mj_forward(model, data);
  for (Word k = 0; k < work.steps; ++k) mj_step(model, data);
  mj_rnePostConstraint(model, data);
  mjtNum* next = work.results + row * work.of.width;
  const Word* size = work.of.sizes.data();
  for (const mjtNum* field : {RESULTS}) mju_copy(next, field, *size), next += *size++;
}

}  // namespace

extern "C" {

void add_model(Word key, const mjModel* model, Word width, const Word* sizes, int count) {
  const std::lock_guard guard(lock);
  models.try_emplace(key, Model{model, width, {sizes, sizes + count}});
}

// model, steps, then the address and the size of the states, controls, numbers and new states
void step(const Word* words) {
  thread_local std::map<std::pair<Word, Word>, Batch> batches;
  Batch& found = batches.try_emplace({words[0], words[3]}, words[0], words[3], words[7]).first->second;
  mjBatch* const batch = found.batch.get();
  const Word width = found.of.width, kept = mjb_nstate(batch);
  for (Word row = 0; row < found.rows; ++row) {
    found.apply(row, (mjtNum*)words[6]);
    mju_copy(mjb_state(batch) + row * kept, (mjtNum*)words[2] + row * width, kept);
  }
  mjWarningStat* const warnings = mjb_warning(batch);
  std::memset(warnings, 0, found.rows * mjNWARNING * sizeof *warnings);
  mjtNum* const after = (mjtNum*)words[8];
  Work work{found.of, words[1], (mjtNum*)words[4], after + kept};
  is_ours = true;
  mjb_apply(batch, nullptr, 0, advance, &work, 1);
  is_ours = false;
  for (Word row = 0; row < found.rows; ++row) {
    if (mjb_status(batch)[row]) throw std::runtime_error(mjb_error(batch, row));
    for (int kind = 0; kind < mjNWARNING; ++kind) {
      const mjWarningStat& x = warnings[row * mjNWARNING + kind];
      if (x.number) throw std::runtime_error(mju_warningText(kind, x.lastinfo));
    }
    mju_copy(after + row * width, mjb_state(batch) + row * kept, kept);
  }
}

}  // extern "C"

// From scaled sums to the target. They are transposed in shared memory, so that a thread applies
// the epilogue to a run of neighbouring columns, and reads and writes 16 bytes at a time.
#include "_kernels/tiled/sums.cuh"

// One row of a panel's sums. The runs' first halves lie apart from their second ones, with a gap
// between, so that neither the writes nor the reads meet in a bank.
struct alignas(16) StagedRow {
    static constexpr int HALF_RUN = RUN / 2, SECOND_HALVES = PANEL / 2 + HALF_RUN;
    float sums[PANEL + HALF_RUN];

    DEVICE float& at(int place) {
        const int half = place / HALF_RUN % 2;
        return sums[half * SECOND_HALVES + place / RUN * HALF_RUN + place % HALF_RUN];
    }

    DEVICE const float4* half_run(int run, int half) const {
        return (const float4*)(sums + half * SECOND_HALVES + run * HALF_RUN);
    }
};

// Stages a lane's sums from `first` to `last`. The first belong to rows[0]. The lane's tiles start
// at `first_place` of the panel, and are `pitch` apart.
template <int LENGTH>
DEVICE void stage_sums(StagedRow* rows, const float (&totals)[TILES][LENGTH], int first, int last,
                       int first_place, int pitch) {
    StagedRow* own_rows = rows + row_of(0);
    float* own = &own_rows->at(first_place + mma_group());
    UNROLL
    for (int tile = 0; tile < TILES; ++tile) {
        UNROLL
        for (int i = first; i < last; ++i) {
            const int row = (i - first) / MMA_SUMS * 8 + i % 2;
            const int runs = (tile * pitch + 8 * half_of(i)) / RUN;
            own[row * (sizeof(StagedRow) / sizeof(float)) + runs * StagedRow::HALF_RUN] =
                totals[tile][i];
        }
    }
}

// Where a run lies in one of the epilogue's matrices.
template <class Stored>
struct RunAt {
    Stored* first;
    i64 stride;
    int length;  // the last run of a row may be short

    DEVICE bool is_whole() const {
        return stride == 1 && length == RUN && (u64)first % alignof(Run<Stored>) == 0;
    }

    DEVICE Run<Stored> load() const {
        if (is_whole()) return *(const Run<Stored>*)first;
        Run<Stored> run;
        UNROLL
        for (int i = 0; i < RUN; ++i)
            run.at[i] = first[min(i, length - 1) * stride];
        return run;
    }

    DEVICE void store(const Run<Stored>& run) const {
        if (PLAIN || is_whole()) {
            *(Run<Stored>*)first = run;
            return;
        }
        UNROLL
        for (int i = 0; i < RUN; ++i) {
            if (i < length) first[i * stride] = run.at[i];
        }
    }
};

// The parameters' epilogue, with what the macros say known to the compiler.
DEVICE Epilogue known_epilogue(const Parameters& p) {
    Epilogue epilogue = p.epilogue;
    epilogue.code[TERM_C] = C_CODE;
    epilogue.code[TERM_BIAS] = BIAS_CODE;
    epilogue.code[TERM_RESIDUAL] = RESIDUAL_CODE;
    epilogue.activation = ACTIVATION;
    if constexpr (PLAIN) {
        epilogue.scale_c = epilogue.scale_d = nullptr;
        epilogue.amax = nullptr;
    }
    return epilogue;
}

constexpr int PANEL_RUNS = PANEL_COLUMNS / RUN;
constexpr int HALVES = GATED ? 2 : 1;  // of w: the gates, and their `up`

// What one run of the target is made from.
struct RunSums {
    Run<float> of_half[HALVES];
};

// A thread's work on one job: the same run of a panel, in some of the rows.
class Finisher {
    typedef FormatOf<TARGET_CODE> Target;
    typedef FormatOf<BIAS_CODE == NONE ? F32 : BIAS_CODE> Bias;

    const Parameters& p;
    const int batch, top, run, column, length;
    const float alpha;
    Target::Stored* const target;  // in the tile's first row
    Run<Bias::Stored> bias[HALVES];

    DEVICE i64 index_in(const MatrixStrides& strides, int row, int half) const {
        const int own_column = column + half * (p.n / 2);
        return batch * strides.batch + (top + row) * strides.row + own_column * strides.column;
    }

    template <class Stored>
    DEVICE Run<Stored> load_term(Term term, int row, int half) const {
        const MatrixStrides& strides = p.term_strides[term];
        Stored* first = (Stored*)p.epilogue.term[term] + index_in(strides, row, half);
        return RunAt<Stored>{first, strides.column, length}.load();
    }

    // The reader of terms that epilogue.cuh asks for.
    DEVICE auto terms(int row, int half) const {
        return [=](Term term, auto use) {
            if (term == TERM_BIAS) {
                UNROLL
                for (int i = 0; i < RUN; ++i)
                    use(i, Bias::read(bias[half].at[i]));
                return;
            }
            with_format(known_epilogue(p).code[term], [&](auto format) {
                const auto values = load_term<typename decltype(format)::Stored>(term, row, half);
                UNROLL
                for (int i = 0; i < RUN; ++i)
                    use(i, format.read(values.at[i]));
            });
        };
    }

public:
    DEVICE Finisher(const Parameters& p, const Job& job, int panel, int thread)
        : p(p),
          batch(job.target_batch()),
          top(job.top),
          run(thread % PANEL_RUNS),
          column(job.column + panel * PANEL_COLUMNS + run * RUN),
          length(min(target_columns(p) - column, RUN)),
          alpha(p.epilogue.alpha),
          target((Target::Stored*)p.target + index_in(p.target_strides, 0, 0)) {
        if (BIAS_CODE == NONE || !has_columns()) return;
        UNROLL
        for (int half = 0; half < HALVES; ++half) {
            bias[half] = load_term<Bias::Stored>(TERM_BIAS, 0, half);
        }
    }

    DEVICE bool has_columns() const { return length > 0; }

    // `read(part, address)` gives four sums of one of the SPLIT parts of k, which are added in a
    // fixed order.
    template <class Read>
    DEVICE RunSums sums_in(const StagedRow& row, Read read) const {
        RunSums sums;
        UNROLL
        for (int part = 0; part < SPLIT; ++part) {
            UNROLL
            for (int quarter = 0; quarter < 2 * HALVES; ++quarter) {
                const int half = quarter / 2, half_run = quarter % 2;
                const float4 four = read(part, row.half_run(run + half * PANEL_RUNS, half_run));
                const float values[] = {four.x, four.y, four.z, four.w};
                UNROLL
                for (int i = 0; i < 4; ++i) {
                    float& sum = sums.of_half[half].at[4 * half_run + i];
                    sum = part ? sum + values[i] : values[i];
                }
            }
        }
        return sums;
    }

    // Applies the epilogue, and writes the run in this row of the tile.
    DEVICE void finish(int row, const RunSums& sums) const {
        const Epilogue epilogue = known_epilogue(p);
        const auto applied_already = [](auto) {};
        float x[HALVES][RUN];
        UNROLL
        for (int half = 0; half < HALVES; ++half) {
            scale_sums(x[half], alpha, applied_already, applied_already, [&](auto use) {
                UNROLL
                for (int i = 0; i < RUN; ++i)
                    use(i, sums.of_half[half].at[i]);
            });
            add_terms_before_activation(epilogue, x[half], terms(row, half));
        }
        UNROLL
        for (int i = 0; i < RUN; ++i) {
            x[0][i] = fast_activated(x[0][i], ACTIVATION) * (GATED ? x[HALVES - 1][i] : 1);
        }
        conclude(epilogue, x[0], terms(row, 0), [&](u32* amax) {
            u32 largest = 0;
            UNROLL
            for (int i = 0; i < RUN; ++i)
                largest = max(largest, i < length ? magnitude(x[0][i]) : 0);
            raise_to(amax, largest);
        });

        Target::Stored* first = target + row * p.target_strides.row;
        RunAt<Target::Stored>{first, p.target_strides.column, length}.store(narrowed(x[0]));
    }

    // Two 16-bit values take one instruction.
    static DEVICE Run<Target::Stored> narrowed(const float (&x)[RUN]) {
        Run<Target::Stored> run;
        if constexpr (is_16_bit_value(TARGET_CODE)) {
            u32 pairs[RUN / 2];
            UNROLL
            for (int i = 0; i < RUN; i += 2)
                pairs[i / 2] = pair_of<TARGET_CODE>(x[i], x[i + 1]);
            memcpy(&run, pairs, sizeof(run));
        } else {
            UNROLL
            for (int i = 0; i < RUN; ++i)
                run.at[i] = Target::write(x[i]);
        }
        return run;
    }
};

// THREADS threads finish a panel of which all rows are staged.
template <int THREADS, class Read>
DEVICE void finish_staged_panel(const Parameters& p, const Job& job, int panel,
                                const StagedRow* rows, int thread, Read read) {
    static_assert(THREADS % PANEL_RUNS == 0, "a thread keeps its columns");
    const Finisher finisher(p, job, panel, thread);
    if (!finisher.has_columns()) return;
    ROLLED
    for (int row = thread / PANEL_RUNS; row < job.rows(); row += THREADS / PANEL_RUNS) {
        finisher.finish(row, finisher.sums_in(rows[row], read));
    }
}

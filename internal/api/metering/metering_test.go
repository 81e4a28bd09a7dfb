package metering_test

import (
	"testing"

	"github.com/hashicorp/go-hclog"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/api/metering"
	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/api/request"
	pb "github.com/muster/muster/proto/muster/v1"
)

func TestACallThatSucceedsAllocatesNothing(t *testing.T) {
	meter, budget := metering.NewMeter(hclog.NewNullLogger()), metering.NewBudget(metering.DefaultPendingBytes)
	put := ops.Batch(ops.Put([]byte("k"), []byte("v"), 0))
	require.Zero(t, testing.AllocsPerRun(100, func() {
		began := metering.Now()
		taken, err := budget.Admit(put)
		budget.Return(taken)
		meter.Observe(request.Write, metering.Now()-began, err)
	}))
}

func TestACallLargerThanTheBudgetGoesAlone(t *testing.T) {
	budget, large := metering.NewBudget(10), ops.Batch(ops.Put([]byte("k"), make([]byte, 100), 0))
	taken, err := budget.Admit(large)
	require.Nil(t, err)
	_, err = budget.Admit(large)
	require.Equal(t, pb.Code_CODE_BUSY, err.GetCode())
	budget.Return(taken)
	require.Zero(t, budget.Used())
}

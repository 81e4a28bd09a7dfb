package training

import (
	"context"
	"errors"
	"runtime"
	"strconv"

	"github.com/muster/muster/internal/util/machine"
)

// rankCount is the value of --nproc-per-node, which accepts torchrun's keywords.
type rankCount int

func (c *rankCount) Type() string   { return "count" }
func (c *rankCount) String() string { return strconv.Itoa(int(*c)) }

func (c *rankCount) Set(text string) error {
	count := runtime.NumCPU()
	switch text {
	case "cpu":
	case "gpu", "auto":
		gpus, err := machine.GPUs(context.Background())
		switch {
		case err != nil:
			return err
		case len(gpus) > 0:
			count = len(gpus)
		case text == "gpu":
			return errors.New("neither CUDA_VISIBLE_DEVICES nor nvidia-smi shows a GPU")
		}
	default:
		var err error
		if count, err = strconv.Atoi(text); err != nil {
			return errors.New("give a number, gpu, cpu or auto")
		}
	}
	*c = rankCount(count)
	return nil
}

// Package machine finds out what this machine has to run jobs with.
package machine

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"time"
)

// queryTimeout allows for a driver that has yet to be loaded.
const queryTimeout = time.Minute

// GPUs returns the GPUs that this process may use, each as CUDA_VISIBLE_DEVICES
// would name it: those in that variable if it is set, or else the UUIDs that
// nvidia-smi lists, since CUDA may number the devices in another order. A machine
// without nvidia-smi has none.
func GPUs(ctx context.Context) ([]string, error) {
	if visible, set := os.LookupEnv("CUDA_VISIBLE_DEVICES"); set {
		return parseVisible(visible), nil
	}
	output, err := query(ctx, "uuid")
	switch {
	case errors.Is(err, exec.ErrNotFound):
		return nil, nil
	case err != nil:
		return nil, fmt.Errorf("list the GPUs with nvidia-smi: %w: %s", err, strings.TrimSpace(string(output)))
	}
	var uuids []string
	for line := range strings.Lines(string(output)) {
		if strings.HasPrefix(line, "GPU-") { // warnings come on the same stream
			uuids = append(uuids, strings.TrimSpace(line))
		}
	}
	return uuids, nil
}

// GPUModel returns the name of the machine's first GPU, if it has one.
func GPUModel(ctx context.Context) string {
	output, err := query(ctx, "name")
	if err != nil {
		return ""
	}
	first, _, _ := strings.Cut(string(output), "\n")
	return strings.TrimSpace(first)
}

// query returns a line for each GPU.
func query(ctx context.Context, field string) ([]byte, error) {
	ctx, cancel := context.WithTimeout(ctx, queryTimeout)
	defer cancel()
	cmd := exec.CommandContext(ctx, "nvidia-smi", "--query-gpu="+field, "--format=csv,noheader")
	cmd.WaitDelay = time.Second
	return cmd.Output()
}

// parseVisible stops, as CUDA does, at the first entry that names no device.
func parseVisible(list string) (devices []string) {
	for entry := range strings.SplitSeq(list, ",") {
		entry = strings.TrimSpace(entry)
		isIndex := entry != "" && strings.Trim(entry, "0123456789") == ""
		if !isIndex && !strings.HasPrefix(entry, "GPU-") && !strings.HasPrefix(entry, "MIG-") {
			break
		}
		devices = append(devices, entry)
	}
	return devices
}

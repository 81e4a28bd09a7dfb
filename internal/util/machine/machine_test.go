package machine

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestGPUs(t *testing.T) {
	dir := t.TempDir()
	t.Setenv("PATH", dir)
	for visible, want := range map[string][]string{
		"": nil, "-1": nil, "NoDevFiles": nil, "2, 0": {"2", "0"}, "1,-1,3": {"1"}, "GPU-ab,MIG-cd": {"GPU-ab", "MIG-cd"},
	} {
		t.Setenv("CUDA_VISIBLE_DEVICES", visible)
		gpus, err := GPUs(t.Context())
		require.NoError(t, err)
		assert.Equal(t, want, gpus, "with %q", visible)
	}

	require.NoError(t, os.Unsetenv("CUDA_VISIBLE_DEVICES"))
	gpus, err := GPUs(t.Context())
	require.NoError(t, err)
	assert.Empty(t, gpus, "without nvidia-smi")

	install := func(script string) {
		require.NoError(t, os.WriteFile(filepath.Join(dir, "nvidia-smi"), []byte("#!/bin/sh\n"+script), 0o700))
	}
	install("echo GPU-1a; echo GPU-2b; echo WARNING: infoROM is corrupted")
	gpus, err = GPUs(t.Context())
	require.NoError(t, err)
	assert.Equal(t, []string{"GPU-1a", "GPU-2b"}, gpus)

	install("echo Driver/library version mismatch; exit 18")
	_, err = GPUs(t.Context())
	assert.ErrorContains(t, err, "version mismatch")
}

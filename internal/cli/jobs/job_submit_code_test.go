package jobs

import (
	"bytes"
	"os"
	"path/filepath"
	"testing"

	"github.com/spf13/cobra"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/jobs/codepack"
)

func TestSubmittedCodeHasItsInputsAndNoCredentials(t *testing.T) {
	dir, unpacked := t.TempDir(), t.TempDir()
	withheld := map[string]string{
		"job.yml": "command: ls\ncode: .\ninputs: {table: {path: a.csv}}\n" +
			"checkpoint_storage: {type: s3, bucket: runs, access_key: KEY, secret_key: SECRET}\n",
		"job.yml~":   "checkpoint_storage:\n  type: azure\n  connection_string: SECRET\nmistake: 1\n",
		"twice.yml":  "name: a\nname: b\ncheckpoint_storage: {secret_key: SECRET}\n",
		"other.json": `{"checkpoint_storage": {"account_url": "https://a.example?sig=SECRET"}}`,
	}
	sent := map[string]string{
		".gitignore": "*.csv\n",
		"a.csv":      "1\n",
		"plain.yml":  "checkpoint_storage: {type: s3, bucket: runs, secret_key: }\n",
		"train.py":   "print(config['checkpoint_storage']['secret_key'])\n",
	}
	for _, files := range []map[string]string{withheld, sent} {
		for name, text := range files {
			require.NoError(t, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o644))
		}
	}
	var archive, notes bytes.Buffer
	cmd := &cobra.Command{}
	cmd.SetErr(&notes)
	file, err := readJobFile(cmd, filepath.Join(dir, "job.yml"), "")
	require.NoError(t, err)
	require.NoError(t, packCode(t.Context(), cmd, &archive, file))
	require.NoError(t, codepack.Unpack(&archive, unpacked))
	for name := range withheld {
		assert.NoFileExists(t, filepath.Join(unpacked, name))
		assert.Contains(t, notes.String(), name+" is not sent")
	}
	for name, want := range sent {
		got, err := os.ReadFile(filepath.Join(unpacked, name))
		require.NoError(t, err)
		assert.Equal(t, want, string(got))
	}
}

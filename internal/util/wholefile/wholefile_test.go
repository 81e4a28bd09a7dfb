package wholefile

import (
	"errors"
	"io"
	"io/fs"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestAFileIsReplacedWholeOrNotAtAll(t *testing.T) {
	root, err := os.OpenRoot(t.TempDir())
	require.NoError(t, err)
	defer root.Close()
	writing := func(text string, outcome error) func(io.Writer) error {
		return func(to io.Writer) error {
			_, err := io.WriteString(to, text)
			return errors.Join(err, outcome)
		}
	}
	modified := time.Unix(1_000_000, 0)
	require.NoError(t, Write(root, "a/b", Attributes{Executable: true, Modified: modified}, writing("first", nil)))
	require.ErrorIs(t, Write(root, "a/b", Attributes{}, writing("half", io.ErrUnexpectedEOF)), io.ErrUnexpectedEOF)

	text, err := root.ReadFile("a/b")
	require.NoError(t, err)
	assert.Equal(t, "first", string(text))
	info, err := root.Stat("a/b")
	require.NoError(t, err)
	assert.NotZero(t, info.Mode()&0o100)
	assert.True(t, modified.Equal(info.ModTime()))
	left, err := fs.Glob(root.FS(), "a/*")
	require.NoError(t, err)
	assert.Equal(t, []string{"a/b"}, left)
}
